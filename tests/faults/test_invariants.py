"""The bench's check must be able to fail."""

import pytest
from msgspec.structs import replace

from bench.faults.history import Decision, Result
from bench.faults.invariants import Findings, Run, judge, judge_examples, judge_resent
from bench.faults.load import Sent
from routebook.schemas.control import ExampleSource

RESULT = Result("a", "completed", "billing", attempts=1, text="#a")
DECISION = Decision("a", 1, "billing")
RUN = Run("billing", "message-1", "a", "ran")
SOUND = {
    "accepted": {"a": Sent("refunds", "internal")},
    "results": [RESULT],
    "decisions": [DECISION],
    "runs": [RUN],
}


def test_a_sound_history_passes():
    assert not judge(**SOUND).broken


@pytest.mark.parametrize(
    ("change", "invariant"),
    [
        ({"results": []}, "one Result for each task"),
        ({"results": [RESULT, RESULT]}, "one Result for each task"),
        ({"decisions": []}, "one Decision for each attempt"),
        ({"decisions": [DECISION, DECISION]}, "one Decision for each attempt"),
        ({"runs": [RUN, replace(RUN, message_id="message-2")]}, "no attempt runs twice"),
        ({"runs": [replace(RUN, deed="declined"), RUN]}, "no attempt runs twice"),
        ({"runs": [replace(RUN, agent="partner-billing")]}, "trust domains hold"),
        ({"runs": [replace(RUN, agent="network")]}, "no task is misrouted"),
        ({"results": [replace(RESULT, status="unroutable")]}, '"never ran" is true'),
        ({"results": [replace(RESULT, text="#ab")]}, "an answer is the task's own"),
        ({"runs": [replace(RUN, agent="payouts")]}, "no task runs without its approval"),
        ({"decisions": [replace(DECISION, held="approval")]}, "one review for each hold"),
        ({"accepted": {}}, "only accepted tasks exist"),
    ],
)
def test_each_break_is_named(change, invariant):
    assert invariant in judge(**SOUND | change).broken


@pytest.mark.parametrize(
    ("arrivals", "is_broken"),
    [
        (["Received", "Duplicated", "Duplicated"], False),
        (["Received", "Received"], True),
        (["Received", "Duplicated", "Received"], True),
        (["Received"], True),
        ([], True),
    ],
)
def test_an_archived_id_must_be_logged_as_a_duplicate(arrivals, is_broken):
    judge_resent(found := Findings(), {"a"}, {"a": arrivals})
    assert ("an archived id never runs again" in found.broken) == is_broken


@pytest.mark.parametrize(
    ("stored", "broken"),
    [
        ({"kept": 3}, []),
        ({"kept": 2}, ["a learned example stays"]),
        ({}, ["a learned example stays"]),
        ({"kept": 3, "forgotten": 1}, ["a forgotten example is gone"]),
    ],
)
def test_the_examples_must_be_those_that_were_acknowledged(stored, broken):
    sources = [ExampleSource(name, count, lost=0) for name, count in stored.items()]
    judge_examples(found := Findings(), {"kept": 3, "forgotten": 0}, sources)
    assert list(found.broken) == broken
