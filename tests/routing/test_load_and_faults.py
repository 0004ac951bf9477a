"""Load sharing, the circuit breaker and the clocks, on the real machine with scripted agents."""

from collections import Counter

import pytest

from routebook.routing.decide import decide
from routebook.routing.fold import fold
from routebook.routing.inputs import Arrival, Outcome, Probed, Tick
from routebook.routing.machine import Machine
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.agents import Agent, Card, Skill
from routebook.schemas.choices import Observations, Request
from routebook.schemas.clock import HOUR_MS
from routebook.schemas.control import Apply
from routebook.schemas.dispatch import Heartbeat, Report

WORKS, FAILS, BREAKS = ("completed", None), ("failed", "agent_failed"), ("unknown", "http_error")
REQUEST = Request(required_skills=("work",), has_text=False)


class Office:
    """`behavior` maps an agent to the outcome of its tasks. An agent that it omits hangs."""

    def __init__(self, **agents):
        self.state, self.replayed = State(), State()
        self.now, self.clock_step = 10 * HOUR_MS, 0
        self.machine = Machine(self.state, self.now)
        self.log, self.ended = [], Counter()
        self.behavior = dict.fromkeys(agents, WORKS)
        card = Card("twin", skills=(Skill("work"),))
        self.step(
            Apply(
                tuple(
                    Agent(name=name, uri=name, url="http://127.0.0.1:9", card=card, **settings)
                    for name, settings in agents.items()
                )
            )
        )
        self.step(Heartbeat("d", 10_000, phase="joining"))

    def step(self, given):
        for event in self.machine.step(given, self.now + self.clock_step, self.now):
            if isinstance(event, events.Decided):
                request = self.replayed.tasks[event.task].request
                assert decide(self.replayed, event.task, request, Observations()) == event.choice
            fold(self.replayed, event)
            self.log.append(event)

    def send(self, count):
        for _ in range(count):
            number = self.state.tasks_read + 1
            self.step(Arrival(f"t{number}", number, self.now + self.clock_step, "d", REQUEST))

    def work(self, rounds=1, ms=100):
        """In each round, every call in flight ends."""
        for _ in range(rounds):
            for task_id, task in [item for item in self.state.tasks.items() if item[1].holder]:
                if outcome := self.behavior.get(task.agent):
                    self.ended[task.agent, outcome[0]] += 1
                    self.step(Outcome(task_id, 1, "d", outcome[0], None, outcome[1]))
            self.now += ms
            self.step(Heartbeat("d", 10_000))
            self.step(Tick())

    def count(self, kind):
        return sum(isinstance(event, kind) for event in self.log)


@pytest.mark.parametrize("earlier", [0, 1, 200])
def test_twins_share_a_burst_whatever_one_has_done_before(earlier):
    office = Office(a={}, b={})
    office.step(events.AgentPaused(office.now, "b"))
    office.send(earlier)
    office.work(20)
    office.step(events.AgentResumed(office.now, "b"))
    office.send(1000)
    office.work(40)
    assert office.ended == {("a", "completed"): 500 + earlier, ("b", "completed"): 500}
    assert office.count(events.Withdrawn) == 0


def test_a_burst_is_shared_by_capacity():
    office = Office(a={"concurrency": 30}, b={"concurrency": 10})
    office.send(1000)
    assert office.state.load == {"a": 750, "b": 250}


def test_every_agent_of_a_large_pool_gets_work():
    office = Office(**{f"a{number}": {} for number in range(100)})
    office.send(1000)
    assert len(office.state.load) == 100
    assert max(office.state.load.values()) <= 12


def test_a_twin_that_fails_its_tasks_gets_few_and_stays_up():
    office = Office(a={}, b={})
    office.behavior["b"] = FAILS
    for _ in range(100):
        office.send(4)
        office.work()
    assert 0 < office.ended["b", "failed"] < 40
    assert not office.state.down


@pytest.mark.parametrize("share", [100, 500, 5_000])
@pytest.mark.parametrize("others", [1, 40])
def test_a_canary_gets_its_share(share, others):
    office = Office(canary={"share": share}, **{f"a{number}": {} for number in range(others)})
    for _ in range(20):
        office.send(50)
        office.work()
    office.work(40)
    assert abs(office.ended["canary", "completed"] * 10 - share) <= 30


def test_a_hanging_twin_holds_no_more_than_its_concurrency():
    office = Office(a={}, b={})
    del office.behavior["b"]
    office.send(300)
    office.work(60)
    assert office.ended == {("a", "completed"): 284}
    assert office.count(events.Decided) < 300 + 150


@pytest.mark.parametrize("concurrency", [2, 4, 16])
def test_a_broken_twin_loses_at_most_its_concurrency(concurrency):
    office = Office(a={}, b={"concurrency": concurrency})
    office.behavior["b"] = BREAKS
    office.send(300)
    for _ in range(60):
        office.step(events.AgentCameUp(office.now, "b"))  # its card is still served
        office.step(Probed("b", passed=False))
        office.work(ms=1000)
    assert office.ended == {("b", "unknown"): concurrency, ("a", "completed"): 300 - concurrency}
    assert office.state.faults == {"b": "http_error"}


@pytest.mark.parametrize(
    "outcome",
    [FAILS, ("failed", "agent_error"), ("undeliverable", "refused"), ("unknown", "task_lost")],
)
def test_so_does_one_that_answers_only_its_tasks_with_errors(outcome):
    office = Office(a={}, b={})
    office.behavior["b"] = outcome
    office.send(300)
    for _ in range(30):
        office.step(Probed("b", passed=True))
        office.work()
    assert office.ended == {("b", outcome[0]): 16, ("a", "completed"): 284}


def test_tasks_that_fail_at_both_twins_mark_neither_down():
    office = Office(a={}, b={})
    office.behavior = {"a": FAILS, "b": FAILS}
    office.send(300)
    office.work(20)
    assert (office.ended.total(), office.count(events.AgentWentDown)) == (300, 0)


def test_a_lone_agent_comes_back_with_one_task_and_then_the_rest():
    office = Office(a={})
    office.behavior["a"] = BREAKS
    office.send(100)
    office.work(20)
    office.step(Probed("a", passed=True))
    office.work(5)
    assert (office.ended, office.state.faults) == ({("a", "unknown"): 17}, {"a": "http_error"})
    office.behavior["a"] = WORKS
    office.step(Probed("a", passed=True))
    assert office.state.down  # the pause has doubled
    office.work(20)
    office.step(Probed("a", passed=True))
    office.work()
    assert office.ended["a", "completed"] == 1
    office.work()
    assert office.ended["a", "completed"] == 17


def test_a_lone_agent_that_always_fails_the_probe_is_still_tried():
    office = Office(a={})
    office.behavior["a"] = BREAKS
    office.send(20)
    office.work()
    office.behavior["a"] = WORKS
    office.work(302, ms=1000)
    office.step(Probed("a", passed=False))
    office.work(2)
    assert office.ended["a", "completed"] == 4


@pytest.mark.parametrize("concurrency", [1, 16])
@pytest.mark.parametrize(
    "outcomes", [[FAILS] * 30, [("undeliverable", "refused")] * 30, [BREAKS, WORKS] * 15]
)
def test_failures_about_single_tasks_do_not_mark_an_agent_down(concurrency, outcomes):
    office = Office(a={"concurrency": concurrency})
    for office.behavior["a"] in outcomes:
        office.send(1)
        office.work()
        office.step(Probed("a", passed=True))
    assert (office.ended.total(), office.count(events.AgentWentDown)) == (30, 0)


@pytest.mark.parametrize(("agents", "faults"), [("a", {}), ("ab", {"a": "throttled"})])
def test_a_throttling_agent_is_marked_down_only_if_it_has_an_equal(agents, faults):
    office = Office(**{name: {} for name in agents})
    office.send(2)
    task_id, task = next(item for item in office.state.tasks.items() if item[1].agent == "a")
    report = Report(task.ticket, task_id, "failing", fault="throttled")
    office.step(Heartbeat("d", 10_000, reports=[report]))
    assert office.state.faults == faults


def test_a_dispatchers_report_marks_an_agent_down_unless_that_outage_is_over():
    office = Office(a={})
    office.send(1)
    [(task_id, task)] = office.state.tasks.items()
    report = Report(task.ticket, task_id, "failing", fault="http_error")
    office.step(Heartbeat("d", 10_000, reports=[report]))
    assert office.state.faults == {"a": "http_error"}
    office.now += 1_000
    office.step(Probed("a", passed=True))
    office.step(Heartbeat("d", 10_000, reports=[report]))
    assert office.state.faults == {}


@pytest.mark.parametrize("step_ms", [15_000, 2 * HOUR_MS, -HOUR_MS])
def test_a_step_of_the_wall_clock_changes_no_lease_and_no_wait(step_ms):
    office = Office(a={})
    office.step(events.AgentWentDown(office.now, "a"))
    office.send(1)
    office.clock_step = step_ms
    office.step(Tick())
    office.work(HOUR_MS // 5_000 - 1, ms=5_000)
    assert office.count(events.Closed | events.DispatcherLeft) == 0
    office.now += 10_001
    office.step(Tick())
    assert office.count(events.Closed) == office.count(events.DispatcherLeft) == 1


def taken_over_from_a_leader_whose_clock_was_behind(**agent):
    office = Office(a=agent)
    office.clock_step = -2 * HOUR_MS
    office.step(Arrival("t1", 1, office.now, "d", REQUEST))  # this time is from NATS's clock
    office.now, office.clock_step = office.now + 1_000, 0
    office.machine = Machine(office.state, office.now)
    return office


def test_a_task_held_by_a_leader_whose_clock_was_behind_waits_its_whole_time():
    office = taken_over_from_a_leader_whose_clock_was_behind(approval=True)
    office.work(HOUR_MS // 5_000 - 1, ms=5_000)
    assert office.state.tasks["t1"].hold
    office.work(ms=5_000)
    assert office.state.tasks["t1"].closed == ("undeliverable", "not_reviewed")


def test_a_call_begun_by_a_leader_whose_clock_was_behind_is_no_older_than_its_task():
    office = taken_over_from_a_leader_whose_clock_was_behind()
    assert office.machine.lifecycle.running_ms("t1") == 1_000
