"""The coordinator's state machine: it turns inputs into events, with no I/O and no clock."""

from collections.abc import Callable, Container, Iterable
from typing import Any

from routebook.routing.breaker import UNCERTAIN_FAULTS, fault_in, is_answer
from routebook.routing.decide import Needs
from routebook.routing.fold import fold
from routebook.routing.inputs import (
    Arrival,
    Cancellation,
    Input,
    NoResponders,
    Observation,
    Outcome,
    Probed,
    Reread,
    ReviewGiven,
    Tick,
    Unanswerable,
)
from routebook.routing.lifecycle import Lifecycle
from routebook.routing.queues import DispatcherLease, OrderedSet
from routebook.routing.rebalance import Rebalancer
from routebook.routing.revisions import is_new_file, plan, revised_event, rules_upgrade
from routebook.routing.sharing import most_reliable
from routebook.routing.state import OpenTask, State
from routebook.schemas import events
from routebook.schemas.control import Apply
from routebook.schemas.dispatch import Heartbeat, Report
from routebook.schemas.events import Event
from routebook.schemas.limits import OPEN_TURNS

# A change that affects many waiting tasks is spread over many steps.
_ADVANCES_PER_STEP = 100
_CLOSES_PER_TICK = 2_000


class Machine:
    """Turns inputs into events. A new Machine can resume after any prefix of those events."""

    def __init__(
        self,
        state: State,
        now: int,
        monotonic: int | None = None,
        used_ids: Container[str] | None = None,
    ) -> None:
        """`used_ids` has every id that has been used. By default the state holds them all."""
        self.state, self._used_ids = state, state.used if used_ids is None else used_ids
        self.lifecycle = Lifecycle(state, self._emit, now, now if monotonic is None else monotonic)
        self._rebalancer = Rebalancer(state, self.lifecycle)
        self._events: list[Event] = []
        self._to_advance = OrderedSet.fromkeys(
            name for name, task in state.tasks.items() if not task.hold or task.cancel_requested
        )
        self._handlers: dict[type, Callable[[Any], None]] = {
            Arrival: self._on_arrival,
            Outcome: self._on_outcome,
            Reread: self._on_reread,
            Probed: self._on_probed,
            Observation: self._on_observation,
            ReviewGiven: self._on_review,
            Unanswerable: self._on_unanswerable,
            Cancellation: self._on_cancellation,
            Heartbeat: self._on_heartbeat,
            NoResponders: self._on_no_responders,
            Apply: self._on_apply,
            Tick: self._on_tick,
            events.LeaderChanged: self._on_takeover,
            events.AgentWentDown: self._on_outage,
            events.AgentPaused: self._on_outage,
            events.AgentCameUp: self._on_recovery,
            events.AgentResumed: self._on_recovery,
        }

    def step(self, given: Input, now: int, monotonic: int | None = None) -> list[Event]:
        """Handle one input, and return its events, which are already folded into `state`.

        `now` is the wall clock. It is also used for `monotonic` if that is not given, as in a test.
        """
        self.lifecycle.now, self.lifecycle.monotonic = now, now if monotonic is None else monotonic
        self._handlers.get(type(given), self._emit)(given)
        if not isinstance(given, events.SnapshotTaken):  # which must end its batch
            self.lifecycle.dispatch()
        emitted, self._events = self._events, []
        return emitted

    def take_needs(self) -> list[tuple[str, Needs]]:
        """Return the observations asked for since the last call. Each must get an Observation."""
        needs, self.lifecycle.needs = self.lifecycle.needs, []
        return needs

    @property
    def is_behind(self) -> bool:
        """True while there is work that the next Tick would go on with."""
        return bool(self._to_advance)

    def agents_to_probe(self) -> list[str]:
        suspects = (name for name, breaker in self.lifecycle.breakers.items() if breaker.suspected)
        return [*self.state.faults, *suspects]

    def _emit(self, event: Event) -> None:
        fold(self.state, event)
        self._events.append(event)

    def _on_takeover(self, event: events.LeaderChanged) -> None:
        """Log a new leader, and upgrade an older log to today's format and rules."""
        self._emit(event)
        if self.state.format < events.LOG_FORMAT:
            self._emit(events.FormatUpgraded(event.at, events.LOG_FORMAT))
        if upgrade := rules_upgrade(self.state.registry):
            self._on_apply(upgrade)

    def _on_arrival(self, arrival: Arrival) -> None:
        task_id, sequence, at, digest = arrival.task, arrival.sequence, arrival.at, arrival.digest
        if sequence <= self.state.tasks_read:
            return
        producer, user = arrival.producer, arrival.user
        # Check for a used id first, so that an invalid message cannot take another task's Result.
        if task_id in self._used_ids:
            self._emit(events.Duplicated(at, task_id, sequence, digest, producer, user))
            return
        origin = producer, user, arrival.parent, arrival.part
        self._emit(events.Received(at, task_id, sequence, digest, arrival.request, *origin))
        task = self.state.tasks[task_id]
        conversation = task.request.conversation
        if conversation and len(self.state.conversations[conversation].turns) > OPEN_TURNS:
            self.lifecycle.close(task_id, "undeliverable", "conversation_full")
        if task.parent:
            parent = self.state.tasks.get(task.parent)
            if parent is None or parent.closed or parent.cancel_requested:
                self.lifecycle.cancel(task_id)
        self.lifecycle.admit(task_id, task)

    def _on_outcome(self, outcome: Outcome) -> None:
        state, task_id, now = self.state, outcome.task, self.lifecycle.now
        task = state.tasks.get(task_id)
        if task is None:
            if task_id not in self._used_ids:
                self._emit(events.Adopted(now, task_id, outcome.sequence))
            return
        conversation = task.request.conversation
        remote = outcome.remote if conversation else None
        self.lifecycle.forget(task_id, task)
        self._emit(
            events.Finished(now, task_id, outcome.sequence, outcome.digest, outcome.status, remote)
        )
        if task.agent in state.registry.agents and not task.closed:
            self._count_outcome(task.agent, task, outcome)
        if conversation and (turns := state.conversations[conversation].turns):
            self.lifecycle.advance(turns[0])
        if task.parent:
            self.lifecycle.advance(task.parent)

    def _count_outcome(self, agent: str, task: OpenTask, outcome: Outcome) -> None:
        """Tell the agent's circuit breaker what a Result shows about the agent."""
        state, breaker = self.state, self.lifecycle.breakers[agent]
        fault = fault_in(outcome.status, outcome.code, outcome.remote is not None)
        if outcome.code == "agent_failed" and self._has_a_more_reliable_equal(agent):
            fault = "agent_error"
        if fault:
            concurrency = state.registry.agents[agent].concurrency
            if not breaker.note_fault(task.ticket, state.tickets, concurrency):
                return
            if fault not in UNCERTAIN_FAULTS or self._equals_for_queue(agent):
                self._on_outage(events.AgentWentDown(self.lifecycle.now, agent, fault))
            elif agent not in state.down:
                breaker.suspected = fault
        elif is_answer(outcome.status, outcome.code):
            breaker.note_answer(task.ticket)

    def _equals_for_queue(self, agent: str) -> list[str]:
        """Return the agents that are up, and could take the tasks that wait for this one."""
        waiting = self.lifecycle.queues[agent].heads()
        return [name for task_id in waiting for name in self.lifecycle.alternatives(task_id)]

    def _has_a_more_reliable_equal(self, agent: str) -> bool:
        return agent not in most_reliable(self.state, [agent, *self._equals_for_queue(agent)])

    def _on_probed(self, probed: Probed) -> None:
        state, lifecycle, agent = self.state, self.lifecycle, probed.agent
        if fault := state.faults.get(agent):
            has_equal = any(not state.outage(other) for other in state.registry.peers(agent))
            can_wait = has_equal and fault != "throttled"  # a throttled trial loses no task
            if lifecycle.breakers[agent].note_probe(probed.passed, lifecycle.monotonic, can_wait):
                self._recover(events.AgentCameUp(lifecycle.now, agent))
        elif (breaker := lifecycle.breakers.get(agent)) and breaker.suspected:
            if probed.passed and not probed.was_refused:
                breaker.clear_suspicion(state.tickets)
                lifecycle.wake(agent)
            else:
                self._on_outage(events.AgentWentDown(lifecycle.now, agent, breaker.suspected))

    def _on_reread(self, reread: Reread) -> None:
        self.lifecycle.update_request(reread.task, reread.request)

    def _on_observation(self, observation: Observation) -> None:
        self.lifecycle.take_answer(observation.task, observation.answer, observation.revision)

    def _on_review(self, given: ReviewGiven) -> None:
        self.lifecycle.review(given.task, given.review)

    def _on_unanswerable(self, unanswerable: Unanswerable) -> None:
        task = self.state.tasks.get(unanswerable.task)
        if task and not (task.closed or task.agent or task.split):
            self.lifecycle.close(unanswerable.task, "undeliverable", unanswerable.code)

    def _on_cancellation(self, cancellation: Cancellation) -> None:
        self.lifecycle.cancel(cancellation.task)

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        name, lifecycle = heartbeat.dispatcher, self.lifecycle
        if name not in lifecycle.leases:
            if heartbeat.phase != "joining":
                return
            self._emit(events.DispatcherJoined(lifecycle.now, name, heartbeat.capacity))
            lifecycle.leases[name] = DispatcherLease(heartbeat.capacity, lifecycle.monotonic)
        lease = lifecycle.leases[name]
        lease.renew(lifecycle.monotonic)
        lease.heard_at = lifecycle.monotonic
        lease.draining |= heartbeat.phase in ("draining", "gone")
        for report in heartbeat.reports:
            self._on_report(name, report)
        if heartbeat.phase == "gone":
            for task_id in self._held_by(name):
                if (ticket := self.state.tasks[task_id].ticket) > heartbeat.seen:
                    self._on_report(name, Report(ticket, task_id, "stopping"))
            self._remove_dispatcher(name, lapsed=False)

    def _on_no_responders(self, undelivered: NoResponders) -> None:
        if lease := self.lifecycle.leases.get(undelivered.dispatcher):
            lease.heard_at = None
            for ticket, task_id in reversed(undelivered.assignments):
                self._on_report(undelivered.dispatcher, Report(ticket, task_id, "stopping"))

    def _on_report(self, dispatcher: str, report: Report) -> None:
        task_id, now = report.task_id, self.lifecycle.now
        task = self.state.tasks.get(task_id)
        if task is None or task.holder != dispatcher or task.ticket != report.ticket:
            return  # late, or repeated
        agent = task.agent or ""
        if report.kind == "failing":
            if report.fault == "throttled":
                # An agent with no equal stays up: its dispatcher backs off, and nothing is lost.
                is_down = bool(self.lifecycle.alternatives(task_id))
            else:
                is_down = task.ticket > self.lifecycle.breakers[agent].first_ticket
            if is_down:
                self._on_outage(events.AgentWentDown(now, agent, report.fault))
            return
        if report.kind in ("accepted", "declined"):
            self.lifecycle.breakers[agent].note_answer(task.ticket)
            self.lifecycle.wake(agent)
        if report.kind == "accepted":
            if report.remote and report.remote != task.accepted and report.remote.fits_in_log:
                self._emit(events.Accepted(now, task_id, report.remote))
            return
        self.lifecycle.release(task_id, task)
        if report.kind == "declined":
            self._emit(events.Declined(now, task_id))
        else:
            self._emit(events.Returned(now, task_id, report.kind))
            if report.kind in ("unreachable", "cut_off"):
                self._on_outage(events.AgentWentDown(now, agent))
        self.lifecycle.advance(task_id, first=True)

    def _held_by(self, dispatcher: str) -> list[str]:
        held = self.lifecycle.leases[dispatcher].held
        return sorted(held, key=lambda task_id: self.state.tasks[task_id].ticket)

    def _remove_dispatcher(self, dispatcher: str, lapsed: bool) -> None:
        held = self._held_by(dispatcher)
        del self.lifecycle.leases[dispatcher]
        self._emit(events.DispatcherLeft(self.lifecycle.now, dispatcher, lapsed))
        for task_id in held:
            self.lifecycle.advance(task_id)

    def _on_apply(self, apply: Apply) -> None:
        """Log a revision, or raise `InvalidConfig` without changing anything."""
        registry, now = self.state.registry, self.lifecycle.now
        changes, settings = plan(registry, apply, now)
        if not (changes or settings != registry.settings or is_new_file(self.state, apply)):
            return
        for change in changes:
            self._emit(change)
        self._emit(revised_event(apply, registry.revision + 1, settings, now))
        for name in self.lifecycle.breakers.keys() - self.state.registry.agents.keys():
            del self.lifecycle.breakers[name]
        self._advance_some(self.lifecycle.awaiting_cards, *self.lifecycle.queues.values())

    def _on_outage(self, event: events.AgentWentDown | events.AgentPaused) -> None:
        marked = self.state.down if isinstance(event, events.AgentWentDown) else self.state.paused
        if event.agent in self.state.registry.agents and event.agent not in marked:
            if isinstance(event, events.AgentWentDown):
                self.lifecycle.note_outage(event.agent)
                if event.cause:
                    self.lifecycle.breakers[event.agent].open(self.lifecycle.monotonic)
            self._emit(event)
            self._advance_some(self.lifecycle.queues[event.agent])

    def _on_recovery(self, event: events.AgentCameUp | events.AgentResumed) -> None:
        # An agent that fails its calls may still serve its card, so only a probe brings it back.
        if isinstance(event, events.AgentResumed) or event.agent not in self.state.faults:
            self._recover(event)

    def _recover(self, event: events.AgentCameUp | events.AgentResumed) -> None:
        state = self.state
        if event.agent in (state.down if isinstance(event, events.AgentCameUp) else state.paused):
            if isinstance(event, events.AgentCameUp):
                breaker = self.lifecycle.breakers[event.agent]
                breaker.note_recovery(state.tickets, needs_trial=event.agent in state.faults)
            self._emit(event)
            self.lifecycle.wake(event.agent)
            self._advance_some(
                *(self.lifecycle.queues[name] for name in (*state.down, *state.paused))
            )

    def _on_tick(self, tick: Tick) -> None:
        lifecycle = self.lifecycle
        for name, lease in list(lifecycle.leases.items()):
            if tick.stalled:
                lease.renew(lifecycle.monotonic)
            elif lease.lease_ends < lifecycle.monotonic:
                self._remove_dispatcher(name, lapsed=True)
        lifecycle.end_long_waits(_CLOSES_PER_TICK)
        for task_id in lifecycle.overdue(_CLOSES_PER_TICK):
            lifecycle.advance(task_id)
        for task_id in self._rebalancer.tasks_to_move():
            lifecycle.withdraw(events.Withdrawn(lifecycle.now, task_id, "busy"))
        for name in self.state.failing_since:  # the next trial may be due
            lifecycle.wake(name)
        self._advance_some()

    def _advance_some(self, *groups: Iterable[str]) -> None:
        for group in groups:
            self._to_advance.update(dict.fromkeys(group))
        for _ in range(min(len(self._to_advance), _ADVANCES_PER_STEP)):
            self.lifecycle.advance(self._to_advance.popitem(last=False)[0])
