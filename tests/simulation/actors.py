"""A coordinator and a dispatcher, made of the real state machines, with the I/O left to chance."""

from collections import deque

import msgspec

from routebook.routing.attempt import (
    FINAL,
    REPORTS,
    Attempt,
    Phase,
    Signal,
    holder_answer,
    signal_from_holder,
)
from routebook.routing.channels import Channels
from routebook.routing.fold import fold
from routebook.routing.machine import Machine
from routebook.routing.state import State, decode_state, encode_state
from routebook.schemas import events
from routebook.schemas.dispatch import Heartbeat, Report
from routebook.schemas.messages import Remote

_decode_event = msgspec.json.Decoder(events.Event).decode

_STOP_STATUS = {"cancel": "canceled", "deadline": "expired", "timeout": "failed"}
_REFUSALS = {"throttles": Signal.THROTTLE, "refuses": Signal.REFUSAL}


class Coordinator:
    """Leads until its append is fenced off, which may be long after another took over."""

    def __init__(self, world):
        self.world = world
        self.log_end = len(world.log)
        self.state = self._load()
        self.machine = Machine(self.state, world.wall_clock, world.now)
        self.channels = Channels(self.machine)
        self.children = self.children_to_store()
        self.tasks_read, self.results_read = self.state.tasks_read, self.state.results_read
        if "go on from the logged positions" in world.without:
            self.results_read = len(world.results)
        self.has_led = False
        self.pending = deque()  # (an event or None, what follows its commit)
        self.wants = []
        self.owed = [name for name, task in self.state.tasks.items() if task.closed]
        self.to_split = [name for name, task in self.state.tasks.items() if task.split]
        if "store the children that an earlier leader owed" in world.without:
            self.to_split = []
        self.channels.resume()
        self.submit(events.LeaderChanged(world.wall_clock, f"leader-{self.log_end}"))

    @property
    def is_deposed(self):
        return self.log_end != len(self.world.log) and "fence the log" not in self.world.without

    def _load(self):
        """Load through a snapshot at a random point, so that what a snapshot omits shows."""
        state, log = State(), self.world.log
        cut = self.world.random.randint(0, len(log))
        for data in log[:cut]:
            fold(state, _decode_event(data))
        used, state = state.used, decode_state(encode_state(state))
        state.used.update(used)
        for data in log[cut:]:
            fold(state, _decode_event(data))
        return state

    def submit(self, given):
        for event in self.machine.step(given, self.world.wall_clock, self.world.now):
            effect = self._effect_of(event)
            if effect and "effects follow the commit" in self.world.without:
                effect = effect()
            self.pending.append((event, effect))
        self.wants += [(*want, self.state.registry.revision) for want in self.machine.take_needs()]

    def after_commit(self, action):
        self.pending.append((None, action)) if self.pending else action()

    def commit(self, count):
        """Return False if this coordinator has been deposed."""
        world, pending = self.world, self.pending
        if self.is_deposed:
            return False
        while pending and (count > 0 or pending[0][0] is None):
            event, effect = pending.popleft()
            if event:
                count -= 1
                world.log.append(data := msgspec.json.encode(event))
                self.log_end, self.has_led = len(world.log), True
                world.judge.on_event(_decode_event(data))
            if effect:
                effect()
        return True

    def on_heartbeat(self, heartbeat, reply):
        def answer():
            lease, must_confirm = self.channels.answer(heartbeat)
            if not must_confirm:
                reply(lease)
            else:
                self.after_commit(lambda: self.is_deposed or reply(lease))

        self.submit(heartbeat)
        self.after_commit(answer) if self.channels.answer_awaits_commit(heartbeat) else answer()

    def on_no_responders(self, dispatcher, message):
        if found := self.channels.undelivered(dispatcher, message):
            self.submit(found[0])
            self.after_commit(found[1])

    def _effect_of(self, event):
        if (
            isinstance(event, events.Closed)
            or (isinstance(event, events.Received) and event.request is None)
            or (isinstance(event, events.Decided) and event.choice.ends_task)
        ):
            return lambda: self.owed.append(event.task)
        if isinstance(event, events.Decided) and event.choice.children:
            return lambda: self.to_split.append(event.task)
        return self.channels.effect_of(event)

    def children_to_store(self):
        """Yield each child that is owed, or None. This goes on after the leader is deposed."""
        while True:
            name = self.to_split.pop(0) if self.to_split and self.has_led else None
            task = self.state.tasks.get(name)
            for part, child in enumerate(task.split.children, 1) if task else ():
                if not child.task:
                    yield name, part, task.request
            yield None


class Dispatcher:
    """One lease session. After its lease lapses, it finishes the calls that it has made."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.phase = "joining"
        self.is_closed = self.has_lapsed = False
        self.seen = 0
        self.held = {}  # ticket: Delivery
        self.reports = []
        self.unsent = set()

    def heartbeat(self):
        if self.phase == "draining" and not (self.held or self.reports):
            self.phase = "gone"
        heartbeat = Heartbeat(self.name, 3, self.seen, list(self.reports), self.phase)
        if "repeat a report until it is logged" in self.world.without:
            self.reports.clear()
        return heartbeat

    def on_lease(self, heartbeat, lease):
        if not lease.granted:
            self.is_closed = self.has_lapsed = True
            return
        self.reports = [r for r in self.reports if all(r is not one for one in heartbeat.reports)]
        self.phase = "working" if self.phase == "joining" else self.phase
        self._cancel_and_recall(lease)

    def take(self, message):
        if self.phase == "gone" or message.after > self.seen:
            return
        for assignment in message.assignments:
            if assignment.ticket > self.seen:
                self.seen = assignment.ticket
                endpoint = message.endpoints[assignment.agent]
                self.held[assignment.ticket] = Delivery(self, assignment, endpoint)
        self._cancel_and_recall(message)

    def answer_successor(self, ticket):
        self.is_closed = self.has_lapsed = True
        held = self.held.get(ticket)
        return holder_answer(held and held.attempt, ticket > self.seen or ticket in self.unsent)

    def _cancel_and_recall(self, message):
        for ticket in self.held.keys() & message.cancel:
            self.held[ticket].attempt.stop("cancel")
        for ticket in self.held.keys() & message.recall:
            self.held[ticket].attempt.step(Signal.RECALL)


class Delivery:
    """Stands in for the dispatcher's I/O: each phase's work has one of its possible outcomes."""

    def __init__(self, dispatcher, assignment, endpoint):
        self.dispatcher, self.world = dispatcher, dispatcher.world
        self.assignment, self.endpoint = assignment, endpoint
        self.attempt = Attempt(assignment, endpoint.idempotent)
        self.fate = None  # of the call in flight, if it is not an answer
        self.code = "dispatcher_lost"

    def work(self):
        attempt, chance = self.attempt, self.world.random.random()
        if attempt.phase in FINAL:
            return self._finish()
        self.world.judge.kinds[attempt.phase.name] += 1
        if chance < 0.03 and attempt.may_have_run:
            attempt.stop("timeout")
        elif chance < 0.3 and attempt.phase in (Phase.STOPPING, Phase.LINGERING):
            had_result = attempt.has_result
            if attempt.step(Signal.TIME_UP) is Phase.LINGERING and not had_result:
                self._store(_STOP_STATUS[attempt.stop_reason], "timeout")
        elif chance < 0.5 and self.dispatcher.phase == "draining":
            attempt.step(Signal.DRAIN)
        elif signal := self._outcome(attempt.phase):
            attempt.step(signal)
        return None

    def _outcome(self, phase):
        world, assignment, pick = self.world, self.assignment, self.world.random.choice
        has_run = world.judge.runs[assignment.task_id, assignment.attempt] > 0
        answer = Signal.ANSWER_REJECTED if world.declines(assignment) else Signal.ANSWER
        match phase:
            case Phase.LOADING if assignment.in_doubt and world.has_result(assignment.task_id):
                return Signal.RESULT_EXISTS
            case Phase.LOADING:
                return Signal.LOADED if self.endpoint.url else Signal.REFUSAL
            case Phase.UNSENT | Phase.THROTTLED | Phase.PAUSING if self.dispatcher.is_closed:
                return Signal.LEASE_LOST
            case Phase.UNSENT:
                return self._send()
            case Phase.THROTTLED:
                self._report("failing", fault="throttled")
                return pick([Signal.PAUSE_OVER] * 5 + [Signal.REFUSAL])
            case Phase.PAUSING:
                may_resend = not self.attempt.inherited or world.settle(assignment, "resent")
                return Signal.PAUSE_OVER if may_resend else Signal.NOT_SENT_BEFORE
            case Phase.SENT | Phase.STOPPING | Phase.LINGERING:
                return self.fate or pick([answer, answer, answer, Signal.TASK_ID])
            case Phase.STREAMING | Phase.POLLING:
                if not self.attempt.task_id_reported and world.random.random() < 0.7:
                    self.attempt.task_id_reported = True
                    return self._report("accepted", Remote(f"a2a-{assignment.ticket}"))
                return pick([answer, answer, answer, Signal.LOST])
            case Phase.SEARCHING:
                if self.fate is Signal.LOST and world.random.random() < 0.2:
                    self._report("failing", fault="gateway_error")
                return pick([Signal.TASK_ID, Signal.LOST]) if has_run else Signal.LOST
            case Phase.ASKING:
                reply = world.ask_holder(*assignment.first_holder)
                return signal_from_holder(reply, silent_too_long=world.random.random() < 0.3)
            case Phase.CANCELING:
                outcomes = [answer, Signal.ANSWER_CANCELED] if has_run else []
                return pick([*outcomes, Signal.NOT_CONFIRMED])

    def _send(self):
        """The lease is not checked: a freeze between that check and the send is just as bad."""
        world, illness = self.world, self.world.illnesses.get(self.assignment.agent)
        if illness == "down":
            return Signal.NO_CONNECTION
        self.attempt.task_id_reported = False
        self.fate = _REFUSALS.get(illness, illness and Signal.LOST)
        self.code = "unauthorized" if illness == "refuses" else "gateway_error"
        if not illness or (illness == "breaks" and world.random.random() < 0.5):
            world.judge.on_run(self.assignment, self.endpoint.idempotent)
        return Signal.LEFT

    def _finish(self):
        attempt, phase, ticket = self.attempt, self.attempt.phase, self.assignment.ticket
        self.world.judge.kinds[phase.name] += 1
        del self.dispatcher.held[ticket]
        if phase in REPORTS:
            if attempt.was_unsent:
                self.dispatcher.unsent.add(ticket)
            self._report(REPORTS[phase])
        elif phase is Phase.ANSWERED:
            statuses = ["completed", "completed", "failed", "input_required"]
            self._store(self.world.random.choice(statuses), remote=Remote(f"a2a-{ticket}", "c"))
        elif phase in (Phase.STOPPED, Phase.STOP_UNCONFIRMED):
            self._store(_STOP_STATUS[attempt.stop_reason], "timeout")
        elif phase is Phase.UNDELIVERABLE:
            if self.world.settle(self.assignment, "undeliverable"):
                self._store("undeliverable", self.code)
        elif phase is not Phase.DONE:
            self._store(phase.name.lower(), self.code)

    def _store(self, status, code=None, remote=None):
        # A successor may send to an idempotent agent while this holder's stop is being stored.
        is_raced = self.endpoint.idempotent and (
            self.dispatcher.name not in self.world.judge.state.dispatchers
        )
        may_have_run = status != "undeliverable" and (self.attempt.may_have_run or is_raced)
        self.world.store_result(self.assignment.task_id, status, remote, code, may_have_run)

    def _report(self, kind, remote=None, fault=None):
        assignment = self.assignment
        report = Report(assignment.ticket, assignment.task_id, kind, remote, fault)
        self.dispatcher.reports.append(report)
