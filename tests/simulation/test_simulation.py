from collections import Counter
from typing import get_args

import pytest
from msgspec.structs import replace

from routebook.routing import attempt, fold, lifecycle
from routebook.routing.attempt import P, S, always
from routebook.routing.lifecycle import Lifecycle
from routebook.routing.machine import Machine
from routebook.schemas import events
from routebook.schemas.errors import DamagedLog
from routebook.schemas.messages import HoldReason, Method
from tests.simulation.world import World

SEEDS = range(200)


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
    made_outside_the_machine |= {"ArchiveOpened", "Archived", "ArchiveCleared", "ArchiveExpired"}
    made_outside_the_machine |= {"ExamplesImported", "ExamplesForgotten", "Requested"}
    made_outside_the_machine.add("DuplicatesErased")
    every_event = {kind.__name__ for kind in get_args(events.Event)} - made_outside_the_machine
    endings = {"unknown", "undeliverable", "expired", "canceled", "rejected", "invalid"}
    assert every_event | endings | set(get_args(Method)) <= seen.keys()
    holds = {f"held: {reason}" for reason in get_args(HoldReason)}
    assert holds | {"needs_approval", "denied", "not_reviewed"} <= seen.keys()
    assert {"joined", "partial"} <= seen.keys()
    phases = {phase.name for phase in P} - {"FAILED"}  # the simulated agents return no A2A errors
    assert phases | {"never_sent", "busy", "throttled", "gateway_error"} <= seen.keys()


def test_a_seed_gives_the_same_log_again():
    assert run(7).log == run(7).log != run(8).log


def assert_noticed(broken, without=()):
    """Some seed must break the very invariant that the missing rule protects."""
    others = set()
    for seed in range(3 * len(SEEDS)):
        try:
            World(seed, without).run()
        except (AssertionError, DamagedLog) as error:
            if (message := str(error).partition("\n")[0]).startswith(broken):
                return
            others.add(message)
    pytest.fail(f"no seed broke {broken!r}; these broke: {others}")


@pytest.mark.parametrize(
    ("rule", "broken"),
    [
        ("fence the log", "an id was admitted twice"),
        ("effects follow the commit", "an agent got a task that no logged Decision gave it"),
        ("go on from the logged positions", "a task never finished"),
        ("store the children that an earlier leader owed", "a task never finished"),
        ("give a child the same id under every leader", "a request became two children"),
        ("create a Result only once", "a task has two Results"),
        ("repeat a report until it is logged", "a task never finished"),
        ("name a dispatcher anew at each start", "a task that ran is called"),
        ("check for a duplicate before validating", "a task that ran is called invalid"),
    ],
)
def test_it_notices_a_missing_rule_of_the_protocol(rule, broken):
    assert_noticed(broken, [rule])


@pytest.mark.parametrize(
    ("wrong_rule", "broken"),
    [
        ((P.SENT, S.LOST, always, P.UNSENT), "an attempt ran twice"),
        ((P.LOADING, S.LOADED, always, P.UNSENT), "an attempt ran twice"),
        ((P.SEARCHING, S.LOST, always, P.UNDELIVERABLE), "a task that ran is called undeliverable"),
        ((P.ASKING, S.LOST, always, P.NEVER_SENT), "an attempt ran twice"),
        ((P.SENT, S.RECALL, always, P.HANDED_BACK), "an attempt ran twice"),
        ((P.POLLING, S.DRAIN, always, P.HANDED_BACK), "an attempt ran twice"),
        ((P.UNSENT, S.NO_CONNECTION, always, P.DONE), "a task never finished"),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value[0].name}-{value[1].name}",
)
def test_it_notices_a_wrong_transition_of_an_attempt(monkeypatch, wrong_rule, broken):
    rules = attempt.index_rules([wrong_rule, *attempt.TRANSITIONS])
    monkeypatch.setattr(attempt, "_RULES", rules)
    assert_noticed(broken)


def wrap(monkeypatch, owner, name, wrapper):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: wrapper(original, *args))


def test_it_notices_ids_being_forgotten_once_finished(monkeypatch):
    def forget(original, machine, outcome):
        original(machine, outcome)
        del machine.state.used[outcome.task]

    wrap(monkeypatch, Machine, "_on_outcome", forget)
    assert_noticed("an id was admitted twice")


def test_it_notices_a_stray_result_not_being_adopted(monkeypatch):
    def ignore(original, machine, outcome):
        if outcome.task in machine.state.tasks:
            original(machine, outcome)

    wrap(monkeypatch, Machine, "_on_outcome", ignore)
    assert_noticed("a task never finished")


def test_it_notices_a_late_report_hitting_the_next_attempt(monkeypatch):
    def trust(original, machine, _, report):
        if (task := machine.state.tasks.get(report.task_id)) and task.holder:
            original(machine, task.holder, replace(report, ticket=task.ticket))

    wrap(monkeypatch, Machine, "_on_report", trust)
    assert_noticed("an attempt ran twice")


def test_it_notices_the_coordinator_ending_a_held_attempt(monkeypatch):
    def overrule(original, machine, cancellation):
        original(machine, cancellation)
        if (task := machine.state.tasks[cancellation.task]).holder and not task.closed:
            machine._emit(events.Closed(0, cancellation.task, "canceled", "canceled"))

    wrap(monkeypatch, Machine, "_on_cancellation", overrule)
    assert_noticed("a task that ran is called canceled")


def test_it_notices_a_lapsed_attempt_being_sent_again(monkeypatch):
    original = fold._FOLDS[events.DispatcherLeft]

    def assume_unsent(state, event):
        original(state, event)
        for task in state.tasks.values():
            task.in_doubt = False

    monkeypatch.setitem(fold._FOLDS, events.DispatcherLeft, assume_unsent)
    assert_noticed("an attempt ran twice")


def test_it_notices_trust_not_being_checked_at_dispatch(monkeypatch):
    def only_existence(_, lifecycle, task):
        registry = lifecycle._state.registry
        return task.agent in registry.agents and task.request.route in registry.routes

    wrap(monkeypatch, Lifecycle, "_is_permitted", only_existence)
    assert_noticed("a task left its trust domain")


def test_it_notices_approval_not_being_checked_at_dispatch(monkeypatch):
    monkeypatch.setattr(lifecycle, "lacks_approval", lambda state, task: False)
    assert_noticed("a task was sent without approval")
