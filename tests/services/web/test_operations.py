"""Traces and logs, and `up --http` as a process."""

import asyncio
import json
import logging

import aiohttp.web
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from routebook.cli.logs import Formatter
from tests.services.web.gateway.calling import REFUND, Caller, answer_of, message
from tests.support.llm import pick
from tests.support.scripted_agent import ScriptedAgent, error, in_turn, keep_working, replying
from tests.support.system import agents_toml, write_config
from tests.support.waiting import eventually

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACE = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "vendor=7"}
PRIVATE = "hunter2-private"


@pytest.mark.parametrize("text", [REFUND, REFUND + " " * 20_000])
async def test_trace_context_reaches_the_agent_unchanged(web, book, agent, text):
    await book.ask(text, trace=TRACE)
    await web.rpc("SendMessage", TRACE | {"Authorization": "Bearer x"}, message=message(text))
    await web.ask(message(text))
    first, second, untraced = (call.request.headers for call in agent.sends)
    for headers in (first, second):
        assert {name: headers[name] for name in TRACE} == TRACE
    assert "Authorization" not in second and "traceparent" not in untraced


@pytest.fixture
async def collector():
    exports = []

    async def take(request):
        exports.append(await request.read())
        return aiohttp.web.Response()

    app = aiohttp.web.Application()
    app.router.add_post("/v1/traces", take)
    await (runner := aiohttp.web.AppRunner(app)).setup()
    await aiohttp.web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}", exports
    await runner.cleanup()


def spans_in(exports):
    return {
        span.name: span
        for export in exports
        for resource in ExportTraceServiceRequest.FromString(export).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
        if span.trace_id.hex() == TRACE_ID
    }


async def test_an_llm_call_has_a_span(agent, collector, llm, start_system, monkeypatch):
    endpoint, exports = collector
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    llm.anthropic.text = pick("routebook://b", PRIVATE)
    route = f'[routes.default]\ntiebreaker = {{ model = "claude-x", base_url = "{llm.url}" }}\n'
    agents = agents_toml({"a": agent.url}) + 'skills = ["other"]\n' + agents_toml({"b": agent.url})
    book = await start_system(agents + route)
    await book.ask(f"{REFUND} {PRIVATE}", trace=TRACE)
    span = await eventually(lambda: spans_in(exports).get("chat claude-x"))
    noted = {each.key: each.value.string_value or each.value.int_value for each in span.attributes}
    assert span.parent_span_id.hex() == PARENT_ID and "error.type" not in noted
    assert (noted["gen_ai.provider.name"], noted["gen_ai.usage.input_tokens"]) == ("anthropic", 150)
    assert not any(PRIVATE.encode() in export for export in exports)


async def started(process):
    return (await asyncio.to_thread(process.wait_for, r"^ready.*serving (\S+)"))[1]


async def stopped(process):
    process.terminate()
    return await asyncio.to_thread(process.wait, 60)


async def test_up_exports_spans_and_keeps_text_and_secrets_out(
    agent, collector, start_up, nats_url, namespace, tmp_path
):
    endpoint, exports = collector
    toml = agents_toml({"billing": agent.url}) + 'token_env = "AGENT_TOKEN"'
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
    env |= {"ROUTEBOOK_HTTP_TOKEN": f"{PRIVATE}-web", "AGENT_TOKEN": f"{PRIVATE}-agent"}
    config = write_config(tmp_path / "routebook.toml", toml)
    where = "--nats", nats_url, "--namespace", namespace
    up = start_up(*where, "-c", config, "--http", "0", env=env)
    agent.script = in_turn(replying(lambda call: error(-32603, call.text)), keep_working)
    text = f"{REFUND} {PRIVATE}"
    async with Caller(await started(up), auth=("me", f"{PRIVATE}-web")) as web:
        failed = await web.rpc("SendMessage", TRACE, message=message(text, contextId=PRIVATE))
        for method in ("SendMessage", "message/send", "message/stream", PRIVATE):
            await web.rpc(method, message={"parts": PRIVATE, "role": PRIVATE})
        await web.rpc("SendStreamingMessage", message=message(taskId=PRIVATE))
        await web.post("/", json={"id": PRIVATE, PRIVATE: 1})
        await web.get(f"/{PRIVATE}?q={PRIVATE}")
        waiting = asyncio.create_task(web.ask(message(text)))
        await eventually(lambda: agent.tasks)
        assert await stopped(up) == 0
        await asyncio.gather(waiting, return_exceptions=True)

    assert PRIVATE not in up.output and "Traceback" not in up.output
    entries = [json.loads(line) for line in up.output.splitlines() if line.startswith("{")]
    assert entries and all(entry["level"] != "error" for entry in entries), entries
    assert not any(PRIVATE.encode() in export for export in exports)
    spans = spans_in(exports)
    names = "POST /", f"process {namespace}.tasks", "invoke_agent billing"
    request, route, deliver = (spans[name] for name in names)
    assert request.parent_span_id.hex() == PARENT_ID
    assert (route.parent_span_id, deliver.parent_span_id) == (request.span_id, route.span_id)
    heard = agent.sends[0].request.headers
    assert heard["traceparent"] == f"00-{TRACE_ID}-{deliver.span_id.hex()}-01"
    assert heard["tracestate"] == TRACE["tracestate"]
    noted = {each.key: each.value.string_value for each in deliver.attributes}
    assert noted["routebook.task_id"] == failed["result"]["task"]["id"]
    assert (noted["routebook.status"], noted["routebook.error"]) == ("failed", "agent_error")
    assert (noted["gen_ai.operation.name"], noted["error.type"]) == ("invoke_agent", "agent_error")
    noted = {each.key: each.value.string_value for each in route.attributes}
    assert noted["messaging.destination.name"] == f"{namespace}.tasks"


async def test_a_task_outlives_a_killed_gateway(book, agent, start_up, nats_url, namespace):
    words = "--nats", nats_url, "--namespace", namespace, "--only", "http", "--http", "0"
    first, second = start_up(*words), start_up(*words)
    agent.script = keep_working
    async with Caller(await started(first)) as web:
        task = await web.ask(wait=False)
    first.kill()
    (remote_id,) = await eventually(lambda: list(agent.tasks))
    agent.finish(remote_id, "Refunded")
    async with Caller(await started(second)) as web:
        assert answer_of(await web.reaches(task["id"], "completed")) == "Refunded"
    assert await stopped(second) == 0


async def test_up_names_a_busy_port_before_it_starts_anything(start_up, tmp_path):
    async with ScriptedAgent() as occupant:
        up = start_up("--port", "0", "--http", occupant.port)
        assert await asyncio.to_thread(up.wait, 60) == 2
    assert "the port is in use" in up.output and not (tmp_path / "routebook-data").exists()


@pytest.mark.parametrize(
    ("name", "words", "arguments"),
    [
        ("asyncio", f"Exception in callback send({PRIVATE!r})", ()),
        ("library", "could not send %s", (PRIVATE,)),
        ("library", ValueError(PRIVATE), ()),
    ],
)
def test_a_library_cannot_log_text(name, words, arguments):
    failure = ValueError, ValueError(PRIVATE), None
    record = logging.LogRecord(name, logging.ERROR, "here.py", 3, words, arguments, failure)
    line = Formatter().format(record)
    assert PRIVATE not in line and "here.py:3" in line and "ValueError" in line
