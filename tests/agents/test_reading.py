"""Whatever an agent sends, and however the network cuts it up."""

import asyncio
from types import SimpleNamespace

import msgspec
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


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(1, 9), min_size=1))
def test_events_are_the_same_wherever_the_stream_is_cut(newline, sizes):
    stream = b': hi\n\nid: 1\ndata: {"a":\ndata:1}\n\n\nevent: x\ndata: "\xe2\x80\xa8"\n\ndata: 3'
    rest = bytearray(stream.replace(b"\n", newline))

    async def readany():
        sizes.append(size := sizes.pop(0))
        piece, rest[:size] = bytes(rest[:size]), b""
        return piece

    async def read():
        response = SimpleNamespace(content=SimpleNamespace(readany=readany))
        return [msgspec.json.decode(event) async for event in read_events(response)]

    assert asyncio.run(read()) == [{"a": 1}, "\u2028", 3]
