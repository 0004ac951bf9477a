"""The bench's check must be able to fail."""

import pytest

from bench.faults.invariants import Run, judge
from bench.faults.load import Sent

RESULT = {"task_id": "a", "status": "completed", "agent": "billing", "attempts": 1, "text": "#a"}
DECISION = {"task_id": "a", "attempt": 1, "selected_agent": "billing"}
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
        ({"runs": [RUN, RUN._replace(message_id="message-2")]}, "no attempt runs twice"),
        ({"runs": [RUN._replace(deed="declined"), RUN]}, "no attempt runs twice"),
        ({"runs": [RUN._replace(agent="partner-billing")]}, "trust domains hold"),
        ({"runs": [RUN._replace(agent="network")]}, "no task is misrouted"),
        ({"results": [RESULT | {"status": "undeliverable"}]}, '"never ran" is true'),
        ({"results": [RESULT | {"text": "#ab"}]}, "an answer is the task's own"),
        ({"runs": [RUN._replace(agent="payouts")]}, "no task runs without its approval"),
        ({"decisions": [DECISION | {"held": "approval"}]}, "one review for each hold"),
        ({"accepted": {}}, "only accepted tasks exist"),
    ],
)
def test_each_break_is_named(change, invariant):
    assert invariant in judge(**SOUND | change).broken
