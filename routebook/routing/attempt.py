"""The life cycle of one attempt at a dispatcher, as a state machine with no I/O.

`TRANSITIONS` holds every rule. The main one: a message that may have reached an agent is sent
again only if the agent is idempotent. The dispatcher does the work of each phase and reports what
happened as a `Signal`. The simulation runs the same table.
"""

from collections.abc import Callable
from enum import IntEnum, auto
from itertools import product
from typing import Literal

from routebook.schemas.dispatch import Assignment, HolderAnswer, ReportKind

StopReason = Literal["cancel", "deadline", "timeout"]

MAX_RESENDS = 3  # to an idempotent agent


class Phase(IntEnum):
    LOADING = auto()  # reading the task
    UNSENT = auto()  # waiting for the lease and for a connection
    THROTTLED = auto()  # pausing, because the agent refused the call for now
    SENT = auto()  # the message has left, and the agent has returned no task id
    STREAMING = auto()  # the agent has returned a task id, and its reply is still open
    POLLING = auto()  # asking the agent for the task by its id
    SEARCHING = auto()  # looking at the agent for a task whose id never arrived
    ASKING = auto()  # asking the dispatcher that lost this attempt what became of it
    PAUSING = auto()  # before sending again to an idempotent agent
    STOPPING = auto()  # told to stop, and waiting for the task id that a cancel needs
    LINGERING = auto()  # like STOPPING, but the Result is already written
    CANCELING = auto()  # asking the agent to stop

    # Final phases that write the Result
    ANSWERED = auto()
    FAILED = auto()
    UNDELIVERABLE = auto()
    UNKNOWN = auto()
    STOPPED = auto()  # the agent never had the task, or confirmed that it stopped
    STOP_UNCONFIRMED = auto()

    # Final phases that give the attempt back to the coordinator
    DECLINED = auto()
    UNREACHABLE = auto()
    CUT_OFF = auto()  # unreachable, after a call that may have arrived
    HANDED_BACK = auto()
    NEVER_SENT = auto()  # the first holder says that it did not send the message

    DONE = auto()  # nothing is left to do


class Signal(IntEnum):
    # From the work of the current phase
    LOADED = auto()
    RESULT_EXISTS = auto()
    LEFT = auto()  # the message's first byte is about to leave
    TASK_ID = auto()  # the agent's id for the task is known
    REPLY_ENDED = auto()  # with a task id, and without a final answer
    ANSWER = auto()
    ANSWER_REJECTED = auto()
    ANSWER_CANCELED = auto()
    AGENT_ERROR = auto()
    LOST = auto()  # the agent may have acted, and its answer cannot be had this way
    PAUSE_OVER = auto()
    NOT_SENT_BEFORE = auto()
    NOT_CONFIRMED = auto()  # the agent did not confirm a cancel
    LEASE_LOST = auto()
    CRASH = auto()  # a bug in the dispatcher

    # From the work of the current phase, with proof that the call did not run
    TRY_AGAIN = auto()
    THROTTLE = auto()
    NO_CONNECTION = auto()
    REFUSAL = auto()

    # From outside. These may come in any phase, and do nothing where no rule names them.
    STOP = auto()  # a cancel, the deadline or the agent's timeout
    RECALL = auto()  # the coordinator wants the attempt back, unless it may have run
    DRAIN = auto()  # the dispatcher is shutting down
    TIME_UP = auto()  # the wait for a task id, in STOPPING or LINGERING


P, S = Phase, Signal

FINAL = frozenset(phase for phase in Phase if phase >= P.ANSWERED)
REPORTS: dict[Phase, ReportKind] = {
    P.DECLINED: "declined",
    P.UNREACHABLE: "unreachable",
    P.CUT_OFF: "cut_off",
    P.HANDED_BACK: "stopping",
    P.NEVER_SENT: "never_sent",
}
NOT_RUN = (S.TRY_AGAIN, S.THROTTLE, S.NO_CONNECTION, S.REFUSAL)
_OUTSIDE = frozenset({S.STOP, S.RECALL, S.DRAIN, S.TIME_UP})
_ANSWERS = (S.ANSWER, S.ANSWER_REJECTED, S.ANSWER_CANCELED)

_ACTIVE = tuple(phase for phase in Phase if phase not in FINAL)
_SENDING = (P.UNSENT, P.SENT)
_WAITING_TO_SEND = (P.UNSENT, P.THROTTLED, P.PAUSING)
_AWAITING_TASK_ID = (P.SENT, P.STOPPING, P.LINGERING)
_FOLLOWING = (P.STREAMING, P.POLLING)
_IMPLY_A_CALL = (*_FOLLOWING, P.SEARCHING)


class Attempt:
    """The phase of an attempt, and the few facts that the rules depend on."""

    def __init__(self, assignment: Assignment, idempotent: bool) -> None:
        self.phase = P.LOADING
        self.idempotent = idempotent
        self.inherited = assignment.in_doubt or assignment.accepted is not None
        self.knows_first_holder = assignment.first_holder is not None
        self.in_doubt = self.inherited  # a call other than the one in flight may have run
        self.stop_reason: StopReason | None = None
        self.recalled = False
        self.has_result = False
        self.resends = 0
        # The dispatcher keeps these two up to date.
        self.task_id_reported = assignment.accepted is not None
        self.continues_task = False  # the message names an existing task of the agent

    @property
    def may_have_run(self) -> bool:
        return self.in_doubt or self.phase in _AWAITING_TASK_ID

    @property
    def was_unsent(self) -> bool:
        """Whether a final phase shows that no holder's message reached the agent."""
        return not self.in_doubt or self.phase is P.NEVER_SENT

    @property
    def may_send(self) -> bool:
        return self.phase in _SENDING

    @property
    def awaits_agent(self) -> bool:
        return self.phase in (*_AWAITING_TASK_ID, *_IMPLY_A_CALL, P.CANCELING)

    def stop(self, reason: StopReason) -> Phase:
        self.stop_reason = self.stop_reason or reason
        return self.step(S.STOP)

    def step(self, signal: Signal) -> Phase:
        """Apply the first rule that fits, and return the new phase."""
        before = self.phase
        if signal is S.RECALL:
            self.recalled = True
        for condition, after in _RULES.get((before, signal), ()):
            if condition(self):
                self._enter(after, signal)
                return after
        if signal not in _OUTSIDE:
            raise RuntimeError(f"no rule for {signal.name} in {before.name}")
        return before

    def _enter(self, after: Phase, signal: Signal) -> None:
        call_ends = self.phase in _AWAITING_TASK_ID and after not in _AWAITING_TASK_ID
        if (call_ends and signal not in NOT_RUN) or after in _IMPLY_A_CALL:
            self.in_doubt = True
        if after is P.PAUSING:
            self.resends += 1
        elif after is P.LINGERING:
            self.has_result = True
        self.phase = after


def always(_: Attempt) -> bool:
    return True


def in_doubt(attempt: Attempt) -> bool:
    return attempt.in_doubt


def may_have_run(attempt: Attempt) -> bool:
    return attempt.may_have_run


def stopped(attempt: Attempt) -> bool:
    return attempt.stop_reason is not None


def stopped_in_doubt(attempt: Attempt) -> bool:
    return stopped(attempt) and attempt.in_doubt


def recalled_unsent(attempt: Attempt) -> bool:
    return attempt.recalled and not attempt.in_doubt


def task_id_reported(attempt: Attempt) -> bool:
    return attempt.task_id_reported


def continues_task(attempt: Attempt) -> bool:
    return attempt.continues_task


def has_result(attempt: Attempt) -> bool:
    return attempt.has_result


def may_resend(attempt: Attempt) -> bool:
    return attempt.idempotent and attempt.resends < MAX_RESENDS


def can_ask_first_holder(attempt: Attempt) -> bool:
    return attempt.knows_first_holder and not attempt.idempotent


def doubt_is_unlogged(attempt: Attempt) -> bool:
    """Whether this holder made a call that may have run, and the log does not say so."""
    return attempt.in_doubt and not attempt.inherited


Condition = Callable[[Attempt], bool]
Rule = tuple[Phase | tuple[Phase, ...], Signal | tuple[Signal, ...], Condition, Phase]

# Each rule is (phase, signal, condition, next phase). The first rule that fits applies.
TRANSITIONS: list[Rule] = [
    # Starting
    (P.LOADING, S.RESULT_EXISTS, always, P.DONE),
    (P.LOADING, S.LOADED, stopped_in_doubt, P.CANCELING),
    (P.LOADING, S.LOADED, stopped, P.STOPPED),
    (P.LOADING, S.LOADED, task_id_reported, P.POLLING),
    (P.LOADING, S.LOADED, in_doubt, P.SEARCHING),
    (P.LOADING, S.LOADED, recalled_unsent, P.HANDED_BACK),
    (P.LOADING, S.LOADED, always, P.UNSENT),
    # Sending. A call is repeated here only with proof that it did not run.
    (_SENDING, S.LEFT, always, P.SENT),
    (_SENDING, (S.TRY_AGAIN, S.THROTTLE), recalled_unsent, P.HANDED_BACK),
    (_SENDING, S.TRY_AGAIN, always, P.UNSENT),
    (_SENDING, S.THROTTLE, always, P.THROTTLED),
    ((P.THROTTLED, P.PAUSING), S.PAUSE_OVER, always, P.UNSENT),
    (_SENDING, S.NO_CONNECTION, in_doubt, P.CUT_OFF),
    (_SENDING, S.NO_CONNECTION, always, P.UNREACHABLE),
    ((P.LOADING, *_SENDING, P.THROTTLED), S.REFUSAL, in_doubt, P.UNKNOWN),
    ((P.LOADING, *_SENDING, P.THROTTLED), S.REFUSAL, always, P.UNDELIVERABLE),
    # Following the agent's task
    (P.SENT, S.TASK_ID, always, P.STREAMING),
    ((P.UNSENT, P.SEARCHING), S.TASK_ID, always, P.POLLING),
    ((P.SENT, P.STREAMING), S.REPLY_ENDED, always, P.POLLING),
    (P.STREAMING, (S.LOST, *NOT_RUN), always, P.POLLING),
    # Recovering a call that may have run
    (_SENDING, S.LOST, always, P.SEARCHING),
    ((P.SEARCHING, P.POLLING), S.LOST, may_resend, P.PAUSING),
    (P.SEARCHING, S.LOST, can_ask_first_holder, P.ASKING),
    ((P.SEARCHING, P.POLLING, P.ASKING), S.LOST, always, P.UNKNOWN),
    (P.ASKING, S.NOT_SENT_BEFORE, always, P.NEVER_SENT),
    (P.PAUSING, S.NOT_SENT_BEFORE, always, P.UNDELIVERABLE),  # as its first holder has settled
    (P.ASKING, S.RESULT_EXISTS, always, P.DONE),
    # Stopping for a cancel, the deadline or the timeout
    (_WAITING_TO_SEND, S.STOP, in_doubt, P.CANCELING),
    (_WAITING_TO_SEND, S.STOP, always, P.STOPPED),
    (P.SENT, S.STOP, continues_task, P.CANCELING),
    (P.SENT, S.STOP, always, P.STOPPING),
    ((*_FOLLOWING, P.SEARCHING, P.ASKING), S.STOP, always, P.CANCELING),
    (P.STOPPING, NOT_RUN, in_doubt, P.CANCELING),
    (P.STOPPING, NOT_RUN, always, P.STOPPED),
    (P.STOPPING, S.TIME_UP, always, P.LINGERING),
    ((P.STOPPING, P.LINGERING), (S.TASK_ID, S.REPLY_ENDED, S.LOST), always, P.CANCELING),
    (P.LINGERING, S.TIME_UP, always, P.CANCELING),
    (P.LINGERING, (*NOT_RUN, S.DRAIN), always, P.DONE),
    (_ACTIVE, (*_ANSWERS[1:], S.AGENT_ERROR, S.NOT_CONFIRMED, S.CRASH), has_result, P.DONE),
    (P.CANCELING, (S.NOT_CONFIRMED, S.AGENT_ERROR), always, P.STOP_UNCONFIRMED),
    # The agent's final answer, which stands even after a stop
    (_ACTIVE, (S.ANSWER_REJECTED, S.ANSWER_CANCELED), stopped, P.STOPPED),
    (_ACTIVE, S.ANSWER_REJECTED, always, P.DECLINED),
    (_ACTIVE, _ANSWERS, always, P.ANSWERED),
    (_ACTIVE, S.AGENT_ERROR, always, P.FAILED),
    # Giving the attempt back
    (_WAITING_TO_SEND, S.RECALL, recalled_unsent, P.HANDED_BACK),
    (_WAITING_TO_SEND, S.LEASE_LOST, doubt_is_unlogged, P.DONE),  # the lease's end logs the doubt
    (_WAITING_TO_SEND, S.LEASE_LOST, always, P.HANDED_BACK),
    (_FOLLOWING, S.DRAIN, task_id_reported, P.HANDED_BACK),
    (P.ASKING, S.DRAIN, always, P.HANDED_BACK),
    # A bug in the dispatcher
    (tuple(Phase), S.CRASH, may_have_run, P.UNKNOWN),
    (tuple(Phase), S.CRASH, always, P.UNDELIVERABLE),
]


def holder_answer(attempt: Attempt | None, is_unsent: bool) -> HolderAnswer:
    """Return what a dispatcher that lost its lease says about one of its tickets.

    `attempt` is None unless it is still running. `is_unsent` is for a ticket that is not running.
    """
    if attempt is None:
        return "not_sent" if is_unsent else "ended"
    return "waiting"


def signal_from_holder(answer: str | None, silent_too_long: bool) -> Signal | None:
    """Return what the first holder's answer means, or None to ask it again.

    `answer` is a `HolderAnswer`, or None if the holder is connected but silent.
    """
    if answer == "not_sent":
        return S.NOT_SENT_BEFORE
    if answer == "waiting" or (answer is None and not silent_too_long):
        return None
    return S.LOST


def index_rules(rules: list[Rule]) -> dict[tuple[Phase, Signal], list[tuple[Condition, Phase]]]:
    index: dict[tuple[Phase, Signal], list[tuple[Condition, Phase]]] = {}
    for phases, signals, condition, after in rules:
        for key in product(
            phases if isinstance(phases, tuple) else (phases,),
            signals if isinstance(signals, tuple) else (signals,),
        ):
            index.setdefault(key, []).append((condition, after))
    return index


_RULES = index_rules(TRANSITIONS)
