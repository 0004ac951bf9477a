from collections import Counter
from typing import get_args

import pytest
from msgspec.structs import replace

from routebook.routing import fold
from routebook.routing.lifecycle import Lifecycle
from routebook.routing.machine import Machine
from routebook.schemas import events
from routebook.schemas.errors import DamagedLog
from routebook.schemas.messages import Method
from tests.simulation.world import World

SEEDS = range(300)


def run(seed, without=()):
    try:
        return World(seed, without).run()
    except (AssertionError, DamagedLog) as error:
        error.add_note(f"to see its log: python -m tests.simulation.world {seed}")
        raise


def test_no_schedule_breaks_an_invariant():
    seen = Counter()
    for seed in SEEDS:
        seen += run(seed).judge.kinds
    made_outside_the_machine = {"LogOpened", "Signed", "KeyRotated", "SnapshotTaken"}
    made_outside_the_machine.add("FormatUpgraded")  # only in an older log
    made_outside_the_machine |= {"Repaired", "ContentLost", "DecisionMoved"}
    made_outside_the_machine |= {"ExamplesImported", "ExamplesForgotten", "Requested"}
    every_event = {kind.__name__ for kind in get_args(events.Event)} - made_outside_the_machine
    endings = {"unknown", "undeliverable", "expired", "canceled", "rejected", "invalid"}
    assert every_event | endings | set(get_args(Method)) <= seen.keys()


def test_a_seed_gives_the_same_log_again():
    assert run(7).log == run(7).log != run(8).log


def assert_noticed(without=()):
    with pytest.raises((AssertionError, DamagedLog)):
        for seed in SEEDS:
            run(seed, without)


@pytest.mark.parametrize(
    "rule",
    [
        "fence the log",
        "effects follow the commit",
        "go on from the logged positions",
        "create a Result only once",
        "repeat a report until it is logged",
        "name a dispatcher anew at each start",
        "check for a duplicate before validating",
    ],
)
def test_it_notices_a_missing_rule_of_the_protocol(rule):
    assert_noticed([rule])


def wrap(monkeypatch, owner, name, wrapper):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: wrapper(original, *args))


def test_it_notices_ids_being_forgotten_once_finished(monkeypatch):
    def forget(original, machine, outcome):
        original(machine, outcome)
        del machine.state.used[outcome.task]

    wrap(monkeypatch, Machine, "_on_outcome", forget)
    assert_noticed()


def test_it_notices_a_stray_result_not_being_adopted(monkeypatch):
    def ignore(original, machine, outcome):
        if outcome.task in machine.state.tasks:
            original(machine, outcome)

    wrap(monkeypatch, Machine, "_on_outcome", ignore)
    assert_noticed()


def test_it_notices_a_late_report_hitting_the_next_attempt(monkeypatch):
    def trust(original, machine, _, report):
        if (task := machine.state.tasks.get(report.task_id)) and task.holder:
            original(machine, task.holder, replace(report, ticket=task.ticket))

    wrap(monkeypatch, Machine, "_on_report", trust)
    assert_noticed()


def test_it_notices_the_coordinator_ending_a_held_attempt(monkeypatch):
    def overrule(original, machine, cancellation):
        original(machine, cancellation)
        if (task := machine.state.tasks[cancellation.task]).holder and not task.closed:
            machine._emit(events.Closed(0, cancellation.task, "canceled", "canceled"))

    wrap(monkeypatch, Machine, "_on_cancellation", overrule)
    assert_noticed()


def test_it_notices_a_lapsed_attempt_being_sent_again(monkeypatch):
    original = fold._FOLDS[events.DispatcherLeft]

    def assume_unsent(state, event):
        original(state, event)
        for task in state.tasks.values():
            task.in_doubt = False

    monkeypatch.setitem(fold._FOLDS, events.DispatcherLeft, assume_unsent)
    assert_noticed()


def test_it_notices_trust_not_being_checked_at_dispatch(monkeypatch):
    def only_existence(_, lifecycle, task):
        registry = lifecycle._state.registry
        return task.agent in registry.agents and task.request.route in registry.routes

    wrap(monkeypatch, Lifecycle, "_is_permitted", only_existence)
    assert_noticed()
