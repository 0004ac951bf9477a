"""Whatever an agent sends, and however the network cuts it up."""

import asyncio
import io
from itertools import cycle
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from routebook.agents.answers import AgentAnswer
from routebook.agents.errors import CallError, error_in
from routebook.agents.reading import read_events
from routebook.schemas.messages import Result
from routebook.store.results import decode_result

KEYS = st.sampled_from(
    [
        *("task", "statusUpdate", "artifactUpdate", "message", "kind", "id", "taskId", "status"),
        *("state", "artifact", "artifacts", "artifactId", "parts", "text", "file", "data", "role"),
        *("metadata", "append", "history", "error", "code", "details", "reason"),
    ]
)
LEAVES = st.sampled_from([None, True, 0, -32001, "", "completed", "input-required", "agent"])
ANY_JSON = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=15
)
# Python's str.splitlines would also end a line at the first five.
WORDS = st.sampled_from([*"\u2028\u2029\x85\f\v\ufeff é😀:", "data:", '{"a": 1}'])
DATA_LINES = st.lists(WORDS, max_size=4).map("".join)
OTHER_LINES = st.sampled_from([":", ": hi", ": data: 1", "id: 1", "event: é", "metadata: 1"])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(KEYS, ANY_JSON), max_size=3), st.sampled_from([200, 400, 500]))
def test_any_json_gives_a_result_that_reads_back(events, status):
    answer = AgentAnswer("m")
    for event in events:
        assert isinstance(error_in(status, {"error": event}, None, ""), CallError)
        answer.take(event)
    answer.reply_ended()
    content = {"text": answer.text, "artifacts": answer.artifacts, "message": answer.message}
    result = Result(task_id="t", status="completed", **content)
    assert decode_result(msgspec.json.encode(result)) == result


def events_in(stream, sizes):
    """Read a stream that arrives in chunks of these sizes, over and over."""
    rest, sizes = io.BytesIO(stream), cycle(sizes)

    async def readany():
        return rest.read(next(sizes))

    async def read():
        response = SimpleNamespace(content=SimpleNamespace(readany=readany))
        return [event async for event in read_events(response)]

    return asyncio.run(read())


@st.composite
def streams(draw):
    """Draw events, and one of the ways to write them as a stream."""
    events, lines = draw(st.lists(st.lists(DATA_LINES, max_size=6), max_size=4)), []
    for event in events:
        for data in event:
            lines += draw(st.lists(OTHER_LINES, max_size=1))
            spellings = [f"data: {data}"]
            spellings += [] if data.startswith(" ") else [f"data:{data}"]
            spellings += [] if data else ["data"]
            lines.append(draw(st.sampled_from(spellings)))
        lines += [*draw(st.lists(OTHER_LINES, max_size=1)), *[""] * draw(st.integers(1, 2))]
    stream = draw(st.sampled_from(["", "\ufeff"]))
    for line in lines:
        joins_last_end = not line and stream.endswith("\r")
        stream += line + draw(st.sampled_from(["\r", "\r\n", *([] if joins_last_end else ["\n"])]))
    if draw(st.booleans()):
        stream = stream.rstrip("\r\n")
    expected = ("\n".join(event).encode().strip() for event in events)
    return stream.encode(), [data for data in expected if data]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(streams(), st.lists(st.integers(1, 40), min_size=1, max_size=5))
def test_events_are_the_same_however_the_stream_is_written_and_cut(drawn, sizes):
    stream, expected = drawn
    for chunking in (sizes, [1], [len(stream)]):
        assert events_in(stream, chunking) == expected


@pytest.mark.parametrize("last_line", [b": no more data: bye", b"metadata: 1"])
def test_a_last_line_without_a_line_end_is_data_only_if_it_starts_so(last_line):
    assert events_in(b'data: {"a": 1}\n' + last_line, [100]) == [b'{"a": 1}']
