"""The circuit breaker: notices an agent that fails whatever it is sent, and when to try it again.

It keeps counts in the leader's memory only. Its conclusions are logged as AgentWentDown and
AgentCameUp. All times are monotonic milliseconds.
"""

from dataclasses import dataclass
from typing import cast, get_args

from routebook.schemas.events import Fault
from routebook.schemas.messages import AGENT_STATUSES, Status

FAULTS_TO_OPEN = 5  # faults in a row; fewer if the concurrency is lower, but at least two
# A run of bad tasks gives these too, so they alone do not show that an agent is broken.
UNCERTAIN_FAULTS = ("agent_error", "refused")

_FAULTS = frozenset(get_args(Fault))
_SHORT_PAUSE_MS, _LONGEST_SHORT_PAUSE_MS = 1_000, 60_000
_LONG_PAUSE_FACTOR = 15  # where a trial would risk a task that an equal agent could do
_TRIAL_WITHOUT_PROBE_MS = 300_000  # an agent may take tasks, and yet fail the probe
_NEXT_TRIAL_MS = 60_000  # while a trial has no outcome


def fault_in(status: Status, code: str | None, agent_replied: bool) -> Fault | None:
    """Return the fault of the agent that a Result shows, if it shows one."""
    if code == "timeout":
        return None if agent_replied else "timeout"
    if code in ("task_lost", "answer_lost"):
        return "agent_error"
    has_failed = status in ("unknown", "undeliverable", "failed")
    is_fault = has_failed and code in _FAULTS and code != "throttled"
    return cast(Fault, code) if is_fault else None


def is_answer(status: Status, code: str | None) -> bool:
    """Whether a Result is the agent's own answer, which shows that the agent works."""
    return status in AGENT_STATUSES and code not in _FAULTS


@dataclass
class Breaker:
    """One agent's breaker. It is closed, open (the agent is down) or on trial."""

    faults_in_a_row: int = 0
    lost_slots: int = 0  # faults since a task that started after them was answered
    last_fault_ticket: int = 0  # the newest ticket of any task, at the last fault
    first_ticket: int = 0  # faults up to this ticket belong to an outage that is over
    times_opened: int = 0  # since the last answer
    opened_at: int = 0
    probe_has_failed: bool = False
    suspected: Fault | None = None  # no task starts until a probe confirms or clears this
    on_trial: bool = False
    trial: tuple[str, int] | None = None  # the task, and when it started

    def allows(self, in_flight: int, concurrency: int, now: int) -> bool:
        """Whether another task may start.

        A slot that a fault frees stays empty, so an outage costs at most `concurrency` tasks.
        """
        if self.suspected:
            return False
        if self.on_trial:
            is_due = self.trial is None or now - self.trial[1] > _NEXT_TRIAL_MS
            return is_due and in_flight < concurrency
        return in_flight < max(1, concurrency - self.lost_slots)

    def note_start(self, task_id: str, now: int) -> None:
        if self.on_trial:
            self.trial = task_id, now

    def note_end(self, task_id: str) -> None:
        if self.trial and self.trial[0] == task_id:
            self.trial = None

    def note_answer(self, ticket: int) -> None:
        self.faults_in_a_row = 0
        if ticket > max(self.last_fault_ticket, self.first_ticket):
            self.lost_slots = self.times_opened = 0
            self.on_trial, self.trial = False, None

    def note_fault(self, ticket: int, newest_ticket: int, concurrency: int) -> bool:
        """Count a fault, and return whether the agent should be marked down."""
        if ticket <= self.first_ticket:
            return False
        self.faults_in_a_row += 1
        self.lost_slots += 1
        self.last_fault_ticket = newest_ticket
        return self.on_trial or self.faults_in_a_row >= min(FAULTS_TO_OPEN, max(2, concurrency))

    def open(self, now: int) -> None:
        self.suspected = None
        self.times_opened += 1
        self.opened_at, self.probe_has_failed = now, False

    def note_probe(self, passed: bool, now: int, can_wait: bool) -> bool:
        """Note a probe's outcome, and return whether to try one task now.

        `can_wait` means that an equal agent does the work meanwhile. A probe that passed all
        through the outage says little, so the pause is then longer.
        """
        self.probe_has_failed |= not passed
        pause_ms = _SHORT_PAUSE_MS << min(max(0, self.times_opened - 1), 10)
        pause_ms = min(pause_ms, _LONGEST_SHORT_PAUSE_MS)
        if not passed:
            pause_ms = _TRIAL_WITHOUT_PROBE_MS * (_LONG_PAUSE_FACTOR if can_wait else 1)
        elif can_wait and not self.probe_has_failed:
            pause_ms *= _LONG_PAUSE_FACTOR
        return now - self.opened_at >= pause_ms

    def clear_suspicion(self, newest_ticket: int) -> None:
        """Note that the errors were about their tasks, since the agent answers the probe."""
        self.on_trial, self.times_opened = False, 0
        self.note_recovery(newest_ticket, needs_trial=False)

    def note_recovery(self, newest_ticket: int, needs_trial: bool) -> None:
        self.faults_in_a_row = self.lost_slots = 0
        self.first_ticket, self.suspected = newest_ticket, None
        self.on_trial, self.trial = self.on_trial or needs_trial, None
