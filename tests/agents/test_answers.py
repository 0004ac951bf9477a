"""An answer that comes in pieces, with reasoning, or as data, reads as the agent meant it."""

import asyncio

import pytest

from routebook.agents.answers import AgentAnswer
from routebook.agents.errors import AmbiguousError
from tests.agents.calling import send
from tests.services.dispatcher.desk import endpoint_of
from tests.support.waiting import eventually

TOKENS = ["The refund ", "was sent ", "on Monday."]
SENTENCE = "".join(TOKENS)


def message(text, id="m", **fields):
    return {
        "kind": "message",
        "messageId": id,
        "role": "agent",
        "parts": [{"text": text}],
        **fields,
    }


def status(state, said=None):
    return {"kind": "status-update", "taskId": "t", "status": {"state": state, "message": said}}


def task(state, **fields):
    return {"kind": "task", "id": "t", "status": {"state": state}, **fields}


def answer_to(*events):
    answer = AgentAnswer("question")
    for event in events:
        assert answer.take(event)
    answer.reply_ended()
    return answer


def one_id():
    return [message(token) for token in TOKENS]


def own_ids():
    return [message(token, id=token) for token in TOKENS]


@pytest.mark.parametrize("pieces", [one_id, own_ids])
@pytest.mark.parametrize(
    "stream",
    [
        lambda pieces: [status("working"), *pieces, status("completed")],
        lambda pieces: [status("working"), *pieces],
        lambda pieces: pieces,
        lambda pieces: [*pieces, status("completed")],
        lambda pieces: [*(status("working", piece) for piece in pieces), status("completed")],
        lambda pieces: [task("completed", history=[message("?", role="user"), *pieces])],
        lambda pieces: [status("working"), *pieces, status("completed", message(SENTENCE))],
        lambda pieces: [status("working"), *pieces, status("completed", pieces[-1])],
    ],
)
def test_pieces_of_a_message_are_joined_once(stream, pieces):
    answer = answer_to(*stream(pieces()))
    assert (answer.state, answer.text) == ("completed", SENTENCE)
    assert "".join(part["text"] for part in answer.message["parts"]) == SENTENCE


def test_the_last_piece_may_come_with_the_final_status():
    *first, last = one_id()
    assert answer_to(status("working"), *first, status("completed", last)).text == SENTENCE


@pytest.mark.parametrize(("history", "text"), [([], ""), (one_id(), SENTENCE)])
def test_after_a_broken_stream_only_the_agents_own_record_counts(history, text):
    answer = AgentAnswer("question")
    answer.take(status("working"))
    answer.take(message(TOKENS[0]))
    answer.stream_broke()
    answer.take(task("completed", history=history))
    assert answer.text == text


@pytest.mark.parametrize(
    ("said", "text"),
    [(["退款", "不能", "批准"], "退款不能批准"), (["查询中。", "已退款"], "已退款")],
)
def test_tokens_are_joined_in_a_script_without_spaces(said, text):
    events = [status("working", message(each, id=each)) for each in said]
    assert answer_to(*events, status("completed")).text == text


def test_a_repeated_token_is_kept():
    events = [status("working"), message("ha"), message("ha"), status("completed")]
    assert answer_to(*events).text == "haha"


def test_an_earlier_remark_and_reasoning_are_not_part_of_the_answer():
    first, *rest = one_id()
    reasoning = message("Hmm ", "r", metadata={"agno_content_category": "reasoning"})
    events = [status("working", message("Looking.", "x")), first, reasoning, *rest]
    assert answer_to(*events, status("completed")).text == SENTENCE


def test_a_thought_is_in_the_artifacts_and_not_in_the_text():
    parts = [{"text": "2 and 2.", "metadata": {"adk_thought": True}}, {"text": "It is 4."}]
    answer = answer_to(task("completed", artifacts=[{"parts": list(parts)}]))
    assert (answer.text, answer.artifacts) == ("It is 4.", [{"parts": parts}])
    only_thought = task("working", artifacts=[{"parts": parts[:1]}])
    assert answer_to(only_thought, message("It is 4."), status("completed")).text == "It is 4."


@pytest.mark.parametrize(
    ("data", "question"),
    [
        ({"value": "Which account?"}, "Which account?"),
        ({"interrupts": [{"value": {"question": "Für wen?"}}]}, "Für wen?"),
        ({"question": "Refund?", "options": ["yes", "no"]}, "question: Refund?\noptions: yes, no"),
        ({"tool": "pay", "args": {"eur": 5, "to": "Al"}}, "tool: pay\nargs:\n  eur: 5\n  to: Al"),
    ],
)
def test_a_question_in_a_data_part_is_readable(data, question):
    parts = [{"kind": "data", "data": data}]
    assert answer_to(status("input-required", message("") | {"parts": parts})).text == question
    assert answer_to(task("input-required", artifacts=[{"parts": parts}])).text == question


async def test_bare_messages_are_no_answer_until_their_stream_closes(client_for, start_agent):
    go_on = asyncio.Event()

    async def events(call):
        yield call.say("Hel")
        await go_on.wait()
        yield call.say("lo")
        if call.text == "break":
            call.hang_up()

    agent = await start_agent(lambda call: call.stream(events(call)), streaming=True)
    client, answer = client_for(agent.url, streaming=True), AgentAnswer("m")
    sending = asyncio.create_task(send(client, answer=answer))
    await eventually(lambda: answer.text)
    assert not answer.final
    go_on.set()
    assert ((await sending).state, answer.text) == ("completed", "Hello")
    with pytest.raises(AmbiguousError):
        await send(client, "break")


async def test_a_stream_that_we_cut_is_never_completed(desk, start_agent):
    async def events(call):
        yield call.say("Hel")
        await asyncio.Event().wait()

    agent = await start_agent(lambda call: call.stream(events(call)), streaming=True)
    result = await desk.ask(await endpoint_of(agent.url, timeout_ms=300))
    assert (result.status, result.error.code) == ("failed", "timeout")


async def test_files_that_follow_the_final_status_are_kept(client_for, start_agent):
    def events(call):
        start = [call.status("working"), call.say("Here."), call.status("completed")]
        image = {"artifactId": "image", "parts": [{"raw": "AA=="}]}
        return call.stream([*start, call.task(artifacts=[image])])

    answer = await send(client_for((await start_agent(events)).url, streaming=True))
    assert (answer.text, answer.artifacts[0]["artifactId"]) == ("Here.", "image")


async def test_after_a_stream_with_no_events_the_agent_is_not_streamed(client_for, start_agent):
    async def script(call):
        return await call.stream([]) if call.operation == "stream" else "fine"

    agent = await start_agent(script)
    client = client_for(agent.url, streaming=True)
    with pytest.raises(AmbiguousError):
        await send(client)
    assert (await send(client)).text == "fine"
    assert [call.operation for call in agent.sends] == ["stream", "send"]
