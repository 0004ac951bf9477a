"""One task is led through each kind of wait."""

from msgspec.structs import replace

from routebook.routing.inputs import Arrival, Observation, Outcome
from routebook.routing.machine import Machine
from routebook.routing.waiting import waiting_for
from routebook.schemas import events
from routebook.schemas.choices import Request, Verdict
from routebook.schemas.control import Apply
from routebook.schemas.dispatch import Heartbeat
from routebook.schemas.rules import Tiebreaker
from tests.routing.worlds import agent, match, world


def test_each_wait_is_named():
    agents = agent("a", concurrency=1), agent("b"), agent("unread", card=None)
    state = world(*agents, tiebreaker=Tiebreaker(), min_confidence=0)
    machine = Machine(state, 0)

    def cause_after(*inputs):
        for given in inputs:
            machine.step(given, 0)
        return waiting_for(state, machine.lifecycle, "t").cause

    assert cause_after(Arrival("t", 1, 0, "", Request())) == "matcher"
    assert cause_after(Observation("t", match(), 1)) == "card"
    assert cause_after(Apply(remove_agents=("unread",))) == "matcher"
    assert cause_after(Observation("t", match(a=9_000, b=9_000), 2)) == "llm"
    first = Arrival("first", 2, 0, "", replace(Request(), pin="a"))
    assert cause_after(first, Observation("t", Verdict(("a", "b"), "a"), 2)) == "dispatcher"
    assert cause_after(Heartbeat("d", 10, phase="joining")) == "agent_busy"
    assert cause_after(events.AgentPaused(0, "b"), events.AgentWentDown(0, "a")) == "agent_down"
    assert cause_after(events.AgentCameUp(0, "a"), Outcome("first", 1, "", "completed")) == "answer"
    assert cause_after(Outcome("t", 2, "", "completed")) == "nothing"
