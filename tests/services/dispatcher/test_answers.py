"""What the agent says arrives whole, in 1.0's shape."""

import asyncio
import gzip
import hashlib
import json
import tracemalloc

import msgspec
import pytest
from aiohttp import web

from routebook.schemas import limits
from routebook.schemas.subjects import key_of
from tests.support.scripted_agent import keep_working, raw_result, replying
from tests.support.waiting import eventually

EXACT = (
    '{"big":123456789012345678901234567890,"edge":9007199254740993,"whole":800,'
    '"long":0.12345678901234567890123,"huge":1e999,"path":"C:\\\\logs\\\\a b.pcap"}'
)


def completed_with(parts):
    task = '{"id":"t","status":{"state":"TASK_STATE_COMPLETED"},"artifacts":[{"parts":%s}]}'
    return replying(lambda call: raw_result(task % parts))


async def test_a_result_has_the_answer_and_the_tasks_own_fields(desk, start_agent, version):
    agent = await start_agent(version=version)
    task = {"text": "ping", "metadata": {"ticket": 7}, "conversation": "c"}
    order = await desk.order(agent, task)
    result = await desk.result(order)
    assert (result.status, result.text, result.error) == ("completed", "ping", None)
    assert (result.agent, result.attempts, result.conversation) == ("agent", 1, "c")
    assert result.artifacts[0]["parts"] == [{"text": "ping"}]
    assert result.metadata == agent.sends[0].message["metadata"] == {"ticket": 7}
    assert result.remote.task_id in agent.tasks
    assert result.remote.context_id == order.context_id
    assert result.received_at <= result.started_at <= result.finished_at
    assert [call.operation for call in agent.calls] == ["send"]
    assert desk.reports == []


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_bare_message_is_the_whole_answer(desk, start_agent, version, streaming):
    script = replying(lambda call: call.say("One.", "Two."))
    result = await desk.ask(await start_agent(script, version=version, streaming=streaming))
    assert (result.status, result.text) == ("completed", "One.\nTwo.")
    assert result.message["role"] == "ROLE_AGENT"
    assert result.message["parts"] == [{"text": "One."}, {"text": "Two."}]
    assert "kind" not in result.message


async def test_more_after_a_bare_message_in_a_stream_is_not_lost(desk, start_agent):
    async def events(call):
        yield call.say("Hel")
        yield call.say("lo") if call.text == "pieces" else call.task(text="the real answer")

    agent = await start_agent(lambda call: call.stream(events(call)), streaming=True)
    assert (await desk.ask(agent, "pieces")).text == "Hello"
    assert (await desk.ask(agent, "preamble")).text == "the real answer"


@pytest.mark.parametrize(("size", "status"), [(5_000_000, "completed"), (20_000_000, "failed")])
async def test_a_compressed_answer_counts_in_full(desk, start_agent, monkeypatch, size, status):
    def compressed(call):
        body = json.dumps(call.agent.envelope(call.say("x" * size))).encode()
        return web.Response(body=gzip.compress(body), headers={"Content-Encoding": "gzip"})

    monkeypatch.setattr(limits, "RESULT_BYTES", 10_000_000)
    result = await desk.ask(await start_agent(replying(compressed)))
    assert (result.status, len(result.text)) == (status, size if status == "completed" else 0)


async def test_an_answer_spread_over_artifacts_keeps_them_all(desk, start_agent):
    def spread(call):
        make = call.agent.artifact
        return call.task(said="Done.", artifacts=[make("Hel", "lo", name="a"), make("b", name="b")])

    result = await desk.ask(await start_agent(replying(spread)))
    assert result.text == "Hello\nb"
    assert [artifact["artifactId"] for artifact in result.artifacts] == ["a", "b"]
    assert result.message["parts"] == [{"text": "Done."}]


async def test_the_history_gives_the_answer_but_never_the_prompt(desk, start_agent):
    def in_history(call):
        task = call.task()
        if call.text == "speak":
            task["history"].append(call.say("from the history"))
        return task

    agent = await start_agent(replying(in_history))
    assert (await desk.ask(agent, "speak")).text == "from the history"
    assert (await desk.ask(agent, "say nothing")).text == ""


@pytest.mark.parametrize(
    ("state", "code"),
    [
        ("failed", "agent_failed"),
        ("canceled", None),
        ("input_required", None),
        ("auth_required", None),
    ],
)
async def test_http_200_is_no_success_unless_the_state_is(desk, start_agent, version, state, code):
    script = replying(lambda call: call.task(state, said="Because."))
    result = await desk.ask(await start_agent(script, version=version))
    assert (result.status, result.text) == (state, "Because.")
    assert (result.error and (result.error.code, result.error.message)) == (
        code and (code, "Because.")
    )


async def test_a_task_that_is_still_working_is_polled(desk, start_agent, version):
    agent = await start_agent(keep_working, version=version)
    order = await desk.order(agent)
    accepted = await desk.report(order, "accepted")
    agent.finish(accepted.remote.task_id, "late")
    assert (await desk.result(order)).text == "late"
    configuration = agent.sends[0].params["configuration"]
    assert configuration.get("returnImmediately") is True or configuration["blocking"] is False


def chunks_only(call):
    return [call.chunk("Hel"), call.chunk("lo", append=True), call.status("completed")]


def first_chunk_in_the_snapshot_too(call):
    snapshot = dict(call.task("working", artifacts=[call.agent.artifact("Hel")]))
    return [snapshot, *chunks_only(call)]


def whole_task_at_the_end(call):
    return [*chunks_only(call)[:2], call.task(artifacts=[call.agent.artifact("Hel", "lo")])]


def appending_from_the_start(call):
    return [call.chunk("Hel", append=True), *chunks_only(call)[1:]]


def with_noise(call):
    return [b": ping\r\n\r\n", b"event: x\ndata: ping\n\n", *chunks_only(call), b"data: [DONE]\n\n"]


@pytest.mark.parametrize(
    "events",
    [
        chunks_only,
        first_chunk_in_the_snapshot_too,
        whole_task_at_the_end,
        appending_from_the_start,
        with_noise,
    ],
)
async def test_chunks_join_with_nothing_gained_or_doubled(desk, start_agent, version, events):
    agent = await start_agent(
        lambda call: call.stream(events(call)), version=version, streaming=True
    )
    assert (await desk.ask(agent)).text == "Hello"
    await eventually(lambda: [p.text for p in desk.progress if p.kind == "chunk"] == ["Hel", "lo"])


async def test_progress_is_relayed_while_the_agent_works(desk, start_agent):
    go_on = asyncio.Event()

    async def events(call):
        yield call.status("working", said="Reading the capture")
        await go_on.wait()
        yield call.chunk("x" * 2_000_000)
        yield call.status("input_required", said="More?")
        await asyncio.Event().wait()  # some servers leave the stream open

    agent = await start_agent(lambda call: call.stream(events(call)), streaming=True)
    order = await desk.order(agent)
    first = (await eventually(lambda: desk.progress))[0]
    assert (first.task_id, first.state, first.text) == (
        order.task_id,
        "working",
        "Reading the capture",
    )
    go_on.set()
    result = await desk.result(order)
    assert (result.status, result.text) == ("input_required", "x" * 2_000_000 + "\nMore?")


async def test_seven_seconds_of_silence_trip_nothing(desk, start_agent):
    async def silent(call):
        await asyncio.sleep(7)
        return "awake"

    async def silent_stream(call):
        async def events():
            yield call.status("working")
            yield call.chunk(await silent(call))
            yield call.status("completed")

        return await call.stream(events())

    agents = [await start_agent(silent), await start_agent(silent_stream, streaming=True)]
    results = await asyncio.gather(*map(desk.ask, agents))
    assert [result.text for result in results] == ["awake", "awake"]
    assert [len(agent.calls) for agent in agents] == [1, 1]


async def test_numbers_arrive_exactly_in_both_directions(desk, start_agent):
    agent = await start_agent(completed_with(f'[{{"data":{EXACT},"metadata":{EXACT}}}]'))
    order = await desk.order(agent, f'{{"parts":[{{"data":{EXACT}}}],"metadata":{EXACT}}}'.encode())
    await desk.result(order)
    names = desk.bus.names
    stored = await desk.bus.get(names.result_stream, names.results(key_of(order.task_id)))
    assert agent.sends[0].body.count(EXACT.encode()) == 2
    assert stored.data.count(EXACT.encode()) == 3


async def test_parts_go_both_ways_in_the_older_shape(desk, start_agent):
    parts = [
        {"text": "see", "metadata": {"lang": "en"}},
        {"data": {"a": 1}},
        {"data": [1, 2]},
        {"raw": "+/8=", "mediaType": "image/png", "filename": "../a b.png"},
        {"url": "https://files.example/a.pcap"},
    ]
    script = replying(lambda call: call.task(artifacts=[{"parts": call.message["parts"]}]))
    agent = await start_agent(script, version="0.3")
    result = await desk.ask(agent, {"parts": parts, "metadata": "note"})
    sent = agent.sends[0].message
    assert [part["kind"] for part in sent["parts"]] == ["text", "data", "data", "file", "file"]
    assert sent["parts"][3]["file"] == {
        "bytes": "+/8=",
        "mimeType": "image/png",
        "name": "../a b.png",
    }
    assert sent["metadata"] == {"value": "note"}
    assert result.artifacts == [{"parts": parts}]


async def test_an_emoji_cut_between_chunks_is_put_together(desk, start_agent):
    def events(call):
        cut = [call.chunk("\\ud83d a \ud83d"), call.chunk("\ude00 \udc00", append=True)]
        return call.stream([*cut, call.status("completed")])

    result = await desk.ask(await start_agent(events, streaming=True))
    assert result.text == "\\ud83d a \N{GRINNING FACE} \N{REPLACEMENT CHARACTER}"


async def test_pythons_nan_does_not_cost_the_answer(desk, start_agent):
    result = await desk.ask(await start_agent(completed_with('[{"data":{"mean":NaN,"n":0}}]')))
    assert result.artifacts[0]["parts"] == [{"data": {"mean": "NaN", "n": 0}}]


@pytest.mark.parametrize("depth", [200, 900, 100_000])
async def test_hostile_nesting_ends_one_task_and_no_more(desk, start_agent, depth):
    nested = "[" * depth + "]" * depth
    result = await desk.ask(await start_agent(completed_with(f'[{{"data":{nested}}}]')))
    assert (result.status, result.error.code) == ("failed", "answer_too_deep")
    assert (await desk.ask(await start_agent())).status == "completed"


async def test_fifty_megabytes_arrive_through_the_object_store(desk, start_agent):
    raw = "QUJD" * 12_500_000
    result = await desk.ask(await start_agent(completed_with(f'[{{"raw":"{raw}"}}]')))
    assert result.body_ref
    received = result.artifacts[0]["parts"][0]["raw"]
    assert hashlib.sha256(received.encode()).digest() == hashlib.sha256(raw.encode()).digest()


@pytest.mark.parametrize("form", ["application/json", "text/event-stream"])
async def test_an_endless_answer_is_refused_without_being_held(desk, start_agent, form):
    async def endless(call):
        response = web.StreamResponse(headers={"Content-Type": form})
        await response.prepare(call.request)
        while True:
            await response.write(b"x" * 256 * limits.KIB)

    agent = await start_agent(endless)
    tracemalloc.start()
    try:
        result = await desk.ask(agent)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.status, result.error.code) == ("failed", "answer_too_large")
    assert "128 MiB" in result.error.message
    assert peak < limits.RESULT_BYTES / 4


async def test_endless_chunks_are_refused_and_the_agent_is_told(desk, start_agent, monkeypatch):
    monkeypatch.setattr(limits, "RESULT_BYTES", 100_000)

    async def events(call):
        yield call.status("working")
        for _ in range(200):
            yield call.chunk("x" * 1000, append=True)

    agent = await start_agent(lambda call: call.stream(events(call)), streaming=True)
    assert (await desk.ask(agent)).error.code == "answer_too_large"
    await eventually(lambda: agent.asked("cancel"))


async def test_a_task_is_read_from_its_stream_with_its_trace(desk, start_agent):
    agent = await start_agent()
    trace = {"Traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "k=v", "X-Other": "no"}
    body = json.dumps({"text": "stored"}).encode()
    sequence = await desk.bus.publish(desk.bus.names.tasks(), body, trace)
    result = await desk.ask(agent, sequence=sequence, body=msgspec.Raw(b"null"))
    headers = agent.sends[0].request.headers
    assert result.text == "stored"
    assert (headers["traceparent"], headers["tracestate"]) == (trace["Traceparent"], "k=v")
    assert "X-Other" not in headers
