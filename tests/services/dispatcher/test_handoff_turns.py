"""`handoff_turns`: what a conversation's new agent is told of the earlier turns."""

import asyncio
import json

from aiohttp import web

from routebook.routing.conversations import turns_to_hand_off
from routebook.routing.state import Conversation, OpenTask
from routebook.schemas.choices import Request
from routebook.schemas.events import Erased
from routebook.schemas.turns import PastTurn
from tests.routing.worlds import agent, world
from tests.support.scripted_agent import echo, in_turn, replying
from tests.support.waiting import eventually


async def say(office, name, text, **fields):
    """Send a turn to the agent, and return the users' texts of the turns that came with it."""
    receiver = getattr(office, name)
    receiver.script = replying(lambda call: f"Heard {call.message['parts'][0]['text']}")
    await office.book.ask(text, id=text, agent=name, conversation="c", **fields)
    first, *rest = receiver.calls[-1].message["parts"]
    assert first["text"] == text
    lines = [line for part in rest for line in part["text"].strip().splitlines()[1:]]
    turns = list(map(json.loads, lines))
    assert all(turn["reply"] == f"Heard {turn['user']}" and turn["agent"] != name for turn in turns)
    return [turn["user"] for turn in turns]


async def test_a_new_agent_gets_the_last_turns_that_it_has_not_seen(office):
    await say(office, "network", "a")
    assert await say(office, "billing", "b") == []  # by default
    await office.book.add_route("default", handoff_turns=5)
    for text in "cdefg":
        assert await say(office, "billing", text) == []
    await office.book.erase("e")
    assert await say(office, "network", "h") == ["c", "d", "f", "g"]
    assert await say(office, "billing", "i") == ["h"]


async def test_the_reply_of_a_large_result_is_handed_over(office):
    async def at_length(call):
        return "Here is the trace. " + "x" * 1_100_000

    await office.book.add_route("default", handoff_turns=1)
    office.network.script = at_length
    await office.book.ask("a", agent="network", conversation="c")
    await office.book.ask("b", agent="billing", conversation="c")
    assert '"reply":"Here is the trace. x' in office.billing.texts[-1]


async def test_no_turn_leaves_its_trust_domain_or_its_route(office):
    book = office.book
    await book.add_route("default", handoff_turns=5)
    await book.add_route("other")
    await book.add_agent("billing", trust_domain="internal")
    await say(office, "billing", "a")
    assert await say(office, "network", "b") == []
    assert await say(office, "billing", "c") == []
    await book.add_agent("billing", trust_domain=None)  # "c" still ran in the old domain
    await say(office, "billing", "d", route="other")
    await say(office, "billing", "e")
    assert await say(office, "network", "f") == ["e"]


async def test_a_turn_that_is_erased_while_a_call_is_throttled_is_not_sent_again(office):
    book, erased = office.book, asyncio.Event()

    async def throttle(call):
        await erased.wait()
        return web.Response(status=429, headers={"Retry-After": "0"})

    await book.add_route("default", handoff_turns=5)
    await say(office, "network", "private")
    office.billing.script = in_turn(throttle, echo)
    task_id = await book.publish("next", agent="billing", conversation="c")
    await eventually(lambda: office.billing.sends)
    await book.erase("private")
    erased.set()
    await book.result(task_id)
    assert ["private" in text for text in office.billing.texts] == [True, False]


def test_an_agent_with_approval_gets_no_turn_that_its_reviewer_did_not_see():
    state = world(agent("old"), agent("new", approval=True), handoff_turns=2)
    state.conversations["c"] = Conversation(agent="old", recent=(PastTurn("default", "old", 1, 1),))
    task = OpenTask(2, 0, "", Request(conversation="c"), agent="new")
    assert turns_to_hand_off(state, task) == ()


def test_a_turn_is_left_out_as_soon_as_its_erasure_is_logged():
    state = world(agent("old"), agent("new"), handoff_turns=2)
    turns = tuple(PastTurn("default", "old", number, number) for number in (1, 2))
    state.conversations["c"] = Conversation(agent="old", recent=turns)
    state.erasing["first"] = Erased(0, "first", (1,))
    task = OpenTask(3, 0, "", Request(conversation="c"), agent="new")
    assert turns_to_hand_off(state, task) == turns[1:]
