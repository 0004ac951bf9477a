"""Never reached, may have run, throttled, refused: each has its own ending."""

import time
from email.utils import formatdate

import pytest
from aiohttp import web

from routebook.agents.errors import error_in
from routebook.schemas.clock import now_ms
from routebook.schemas.messages import Remote
from routebook.services.dispatcher.agent_call import throttle_pause_s
from routebook.store.results import find_refusal, find_result
from tests.services.dispatcher.desk import endpoint_of
from tests.support.scripted_agent import (
    decline,
    echo,
    error,
    hang,
    in_turn,
    keep_working,
    raw_result,
    replying,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("impatient")

AT_ONCE = {"Retry-After": "0"}
THROTTLES = {
    "429": lambda call: web.Response(status=429, headers=AT_ONCE),
    "503": lambda call: web.Response(status=503, text="<html>busy</html>", headers=AT_ONCE),
    "session busy": lambda call: error(-32054, "Session operation in progress", 409, **AT_ONCE),
}
LOSSES = {
    "hang up": lambda call: call.hang_up(),
    "500": lambda call: web.Response(status=500),
    "502": lambda call: web.Response(status=502),
    "503": lambda call: web.Response(status=503, text="upstream connect error or reset"),
    "529": lambda call: web.Response(status=529, headers=AT_ONCE),
    "424": lambda call: web.Response(status=424),
    "504": lambda call: error(-32603, "upstream rate limit exceeded", status=504),
    "html": lambda call: web.Response(text="<html>hello</html>"),
    "empty": lambda call: web.Response(),
    "no result": lambda call: raw_result("null"),
    "not a task": lambda call: raw_result('{"ok":true}'),
    "cut short": lambda call: web.Response(text='{"jsonrpc":"2.0","result":{"task":'),
}


@pytest.mark.parametrize("throttle", THROTTLES)
async def test_a_throttled_call_is_repeated_at_the_same_agent(desk, start_agent, throttle):
    busy = replying(THROTTLES[throttle])
    agent = await start_agent(in_turn(busy, busy, echo))
    result = await desk.ask(agent)
    assert (result.status, result.attempts, len(agent.sends)) == ("completed", 1, 3)
    assert desk.reports == []


async def test_throttling_to_the_end_is_undeliverable(desk, start_agent):
    agent = await start_agent(replying(lambda call: web.Response(status=429)))
    result = await desk.ask(agent, give_up_at=now_ms() + 200)
    assert (result.status, result.error.code, len(agent.sends)) == ("undeliverable", "throttled", 1)


async def test_the_agents_timeout_does_not_run_while_it_throttles(desk, start_agent):
    busy = replying(lambda call: web.Response(status=429, headers={"Retry-After": "1.2"}))
    agent = await start_agent(in_turn(busy, echo))
    assert (await desk.ask(await endpoint_of(agent.url, timeout_ms=1000))).status == "completed"


@pytest.mark.parametrize(
    ("throttled", "retry_after_s", "pause_s"),
    [(0, None, 2), (1, None, 4), (3, None, 16), (999, None, 60), (0, 7, 7), (0, 1e9, 60)],
)
def test_the_pause_doubles_or_obeys_and_is_capped(throttled, retry_after_s, pause_s):
    assert pause_s <= throttle_pause_s(throttled, retry_after_s) <= pause_s * 1.1


def test_retry_after_may_be_a_date_or_nonsense():
    date = formatdate(time.time() + 3600, usegmt=True)
    assert 3000 < error_in(429, None, date, "").retry_after_s <= 3600
    for nonsense in ("soon", "-1", "nan", "Mon, 1 Jan 99999999999 00:00:00 GMT"):
        assert error_in(429, None, nonsense, "").retry_after_s is None


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    "reply",
    [
        lambda call: error(-32603, "429 rate limit exceeded", **AT_ONCE),
        lambda call: error(-32603, "ThrottlingException: Rate exceeded", 500),
        lambda call: error(429, "Too Many Requests"),
        lambda call: web.json_response({"error": "RateLimitError"}, status=500),
    ],
)
async def test_an_errors_wording_is_no_proof_that_nothing_ran(desk, start_agent, reply, streaming):
    agent = await start_agent(replying(reply), streaming=streaming)
    assert ((await desk.ask(agent)).status, len(agent.sends)) == ("failed", 1)


async def test_nor_is_an_error_that_speaks_of_streaming(desk, start_agent):
    quoting = replying(lambda call: error(-32603, "LLM: streaming is not supported"))
    agent = await start_agent(quoting, streaming=True)
    assert ((await desk.ask(agent)).status, len(agent.sends)) == ("failed", 1)


async def test_invalid_parameters_are_tried_once_more_without_the_context(desk, start_agent):
    agent = await start_agent(replying(lambda call: error(-32602, "no such router")))
    result = await desk.ask(agent)
    assert (result.status, result.error.code) == ("failed", "agent_error")
    assert ["contextId" in call.message for call in agent.sends] == [True, False]


async def test_but_not_at_an_agent_that_takes_proposed_contexts(desk, start_agent):
    agent = await start_agent(in_turn(echo, replying(lambda call: error(-32602, "no such order"))))
    await desk.ask(agent, message_id="first", context_id="first")
    assert ((await desk.ask(agent)).status, len(agent.sends)) == ("failed", 2)


async def test_an_agent_that_is_down_is_reported_and_nothing_is_written(desk, start_agent):
    agent = await start_agent()
    endpoint = await endpoint_of(agent.url)
    assert (await desk.ask(endpoint)).status == "completed"  # leaves a connection to go stale
    await agent.stop()
    order = await desk.order(endpoint)
    await desk.report(order, "unreachable")
    assert await find_result(desk.bus, order.task_id) is None


@pytest.mark.parametrize("loss", LOSSES)
async def test_a_call_that_may_have_run_is_never_sent_again(desk, start_agent, version, loss):
    agent = await start_agent(replying(LOSSES[loss]), version=version)
    result = await desk.ask(agent)
    assert (result.status, len(agent.sends)) == ("unknown", 1)
    assert "may have acted" in result.error.message


async def test_a_lost_call_is_sent_again_to_an_idempotent_agent(desk, start_agent):
    agent = await start_agent(in_turn(replying(LOSSES["hang up"]), echo))
    assert (await desk.ask(await endpoint_of(agent.url, idempotent=True))).status == "completed"
    first, second = agent.sends
    assert first.message == second.message


async def test_an_idempotent_agent_that_dies_in_a_call_is_cut_off(desk, start_agent):
    agent = await start_agent(hang)
    order = await desk.order(await endpoint_of(agent.url, idempotent=True))
    await eventually(lambda: agent.sends)
    await agent.stop()
    await desk.report(order, "cut_off")


async def test_an_idempotent_agent_is_not_tried_for_ever(desk, start_agent):
    agent = await start_agent(replying(LOSSES["502"]))
    result = await desk.ask(await endpoint_of(agent.url, idempotent=True))
    assert (result.status, len(agent.sends)) == ("unknown", 4)


async def test_a_refusal_after_a_lost_call_is_still_unknown(desk, start_agent):
    refuse = replying(lambda call: web.Response(status=403))
    agent = await start_agent(in_turn(replying(LOSSES["hang up"]), refuse))
    assert (await desk.ask(await endpoint_of(agent.url, idempotent=True))).status == "unknown"


async def test_the_answer_to_a_lost_call_is_recovered_from_the_listing(desk, start_agent):
    def work_then_hang_up(call):
        call.task(text=f"did {call.text}")
        return call.hang_up()

    agent = await start_agent(replying(work_then_hang_up))
    for text in ("one", "two"):
        assert (await desk.ask(agent, text, context_id="shared")).text == f"did {text}"
    assert agent.texts == ["one", "two"]


async def test_a_broken_stream_is_followed_by_polling(desk, start_agent, version):
    async def events(call):
        yield call.status("working")
        yield call.chunk("Hel")
        await eventually(lambda: desk.progress)
        call.task(artifacts=[call.agent.artifact("Hel", "lo")])
        call.hang_up()

    agent = await start_agent(
        lambda call: call.stream(events(call)), version=version, streaming=True
    )
    assert ((await desk.ask(agent)).text, len(agent.sends)) == ("Hello", 1)


@pytest.mark.parametrize("piece", [lambda call: call.chunk("Hel"), lambda call: call.say("Hel")])
async def test_a_broken_stream_that_the_agent_did_not_record_is_unknown(desk, start_agent, piece):
    async def events(call):
        yield call.status("working")
        yield piece(call)
        await eventually(lambda: len(desk.progress) > 1)
        call.task("completed")
        call.hang_up()

    agent = await start_agent(lambda call: call.stream(events(call)), streaming=True)
    result = await desk.ask(agent)
    assert (result.status, len(agent.sends)) == ("unknown", 1)
    assert result.error.code == "answer_lost"


@pytest.mark.parametrize("rest", [b"", b'data: {"jsonrpc":"2.0","id":1,"resu'])
async def test_so_is_one_that_closes_cleanly_before_its_last_chunk(desk, start_agent, rest):
    async def events(call):
        yield call.status("working")
        yield call.chunk("Hel")
        call.task("completed")
        if rest:
            yield rest

    agent = await start_agent(lambda call: call.stream(events(call)), streaming=True)
    result = await desk.ask(agent)
    assert (result.status, result.error.code) == ("unknown", "answer_lost")


@pytest.mark.parametrize(("streaming", "status"), [(True, "unknown"), (False, "completed")])
async def test_so_is_one_that_went_to_another_dispatcher(desk, start_agent, streaming, status):
    agent = await start_agent(streaming=streaming)
    agent.tasks["t"] = {"id": "t"}
    agent.finish("t")
    assert (await desk.ask(agent, accepted=Remote("t"))).status == status


async def test_an_accepted_task_rides_out_an_outage(desk, start_agent):
    agent = await start_agent(keep_working)
    order = await desk.order(agent)
    accepted = await desk.report(order, "accepted")
    for status in (500, 429, 404, 401):
        asked = len(agent.requests)
        agent.guard = lambda request, status=status: web.Response(status=status)
        await eventually(lambda asked=asked: len(agent.requests) > asked)
    await agent.stop()
    agent.guard = None
    agent.finish(accepted.remote.task_id, "still here")
    await agent.start()
    assert ((await desk.result(order)).text, len(agent.sends)) == ("still here", 1)


@pytest.mark.parametrize(("idempotent", "status"), [(False, "unknown"), (True, "completed")])
async def test_a_task_that_the_agent_forgot(desk, start_agent, idempotent, status):
    agent = await start_agent(in_turn(keep_working, echo))
    order = await desk.order(await endpoint_of(agent.url, idempotent=idempotent))
    await desk.report(order, "accepted")
    agent.tasks.clear()
    assert ((await desk.result(order)).status, len(agent.sends)) == (status, 1 + idempotent)


@pytest.mark.parametrize("code", [-32603, -32005, -32000, -32054])
async def test_an_agents_error_is_a_failure_and_is_not_retried(desk, start_agent, code):
    agent = await start_agent(replying(lambda call: error(code, "no such router")))
    result = await desk.ask(await endpoint_of(agent.url, idempotent=True))
    assert (result.status, result.error.code, len(agent.sends)) == ("failed", "agent_error", 1)
    assert "no such router" in result.error.message


async def test_throttling_in_the_middle_of_a_stream_sends_nothing_again(desk, start_agent):
    late = b'data: {"jsonrpc":"2.0","id":1,"error":{"code":429,"message":"slow down"}}\n\n'
    agent = await start_agent(
        lambda call: call.stream([call.status("working"), late]), streaming=True
    )
    assert ((await desk.ask(agent)).status, len(agent.sends)) == ("failed", 1)


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, "refused"),
        (401, "unauthorized"),
        (403, "forbidden"),
        (404, "no_endpoint"),
        (413, "refused"),
    ],
)
async def test_a_call_that_is_turned_away_is_undeliverable(desk, start_agent, status, code):
    agent = await start_agent(replying(lambda call: web.Response(status=status)))
    result = await desk.ask(agent)
    assert (result.status, result.error.code, len(agent.sends)) == ("undeliverable", code, 1)
    assert f"HTTP {status}" in result.error.message


async def test_a_decline_is_a_note_and_a_report(desk, start_agent):
    order = await desk.order(await start_agent(decline))
    await desk.report(order, "declined")
    refusal = await find_refusal(desk.bus, order.task_id)
    assert (refusal.status, refusal.text) == ("rejected", "Not my line of work.")
    assert await find_result(desk.bus, order.task_id) is None


async def test_an_agent_that_names_its_own_contexts_is_obliged(desk, start_agent):
    async def picky(call):
        return error(-32602, "No such thread") if "contextId" in call.message else "fine"

    assert (await desk.ask(await start_agent(picky))).text == "fine"
