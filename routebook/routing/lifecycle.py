"""A task's way from Received to a dispatcher, or to an ending that no agent gave."""

from collections import defaultdict
from collections.abc import Callable
from heapq import heappop, heappush

from msgspec.structs import replace

from routebook.routing.compiled import compile_request
from routebook.routing.decide import Needs, decide
from routebook.routing.queues import DispatcherLease, FairQueue, InFlight, OrderedSet
from routebook.routing.state import OpenTask, State
from routebook.schemas.choices import Advice, Choice, Match, Observations, Verdict
from routebook.schemas.events import Closed, Decided, Dispatched, Event, Withdrawn
from routebook.schemas.messages import Status

_NOTHING_OBSERVED = Observations()


class Lifecycle:
    """`advance` takes a task as far as it can go now. It is always safe to call."""

    def __init__(self, state: State, emit: Callable[[Event], None], now: int) -> None:
        self._state, self._emit, self.now = state, emit, now
        self.wants: list[tuple[str, Needs]] = []
        self.queues: defaultdict[str, FairQueue] = defaultdict(FairQueue)
        self.in_flight = InFlight()
        self.leases = {
            name: DispatcherLease(capacity, now) for name, capacity in state.dispatchers.items()
        }
        self.awaiting_cards: dict[str, None] = {}
        self._observing: dict[str, Observations] = {}
        self._orphans = OrderedSet()  # may have run, and need a dispatcher to find out
        self._stirred = OrderedSet()  # agents that may be able to start a task
        self._alarms: list[tuple[int, str]] = []
        for task_id, task in state.tasks.items():
            self.watch_deadline(task_id, task)
            if task.holder:
                self.leases[task.holder].held.add(task_id)
            if task.agent and (task.holder or task.may_have_run):
                self.in_flight.add(task_id, task.agent)

    def advance(self, task_id: str, first: bool = False) -> None:
        task = self._state.tasks.get(task_id)
        if task is None or task.closed or task.holder:
            return
        if task.may_have_run:
            self._recover(task_id, task)
        elif ending := self._reason_to_end(task):
            self.close(task_id, *ending)
        elif task.agent is None:
            if self._has_its_turn(task_id, task) and task_id not in self._observing:
                self._decide(task_id, task, _NOTHING_OBSERVED)
        elif withdrawal := self._withdrawal(task_id, task, task.agent):
            self.release(task_id, task)
            self._emit(withdrawal)
            self._decide(task_id, task, _NOTHING_OBSERVED)
        else:
            self._enqueue(task_id, task, task.agent, first)

    def observe(self, task_id: str, answer: Match | Verdict | Advice, revision: int) -> None:
        observed = self._observing.pop(task_id, None)
        if observed is None:
            return
        if isinstance(answer, Verdict):
            observed = replace(observed, verdict=answer)
        elif isinstance(answer, Advice):
            observed = replace(observed, advice=answer)
        elif revision == self._state.registry.revision:  # else the cards have changed: ask again
            observed = Observations(answer, observed.advice, observed.verdict)
        self._decide(task_id, self._state.tasks[task_id], observed)

    def close(self, task_id: str, status: Status, code: str) -> None:
        task = self._state.tasks[task_id]
        self.release(task_id, task)
        self._emit(Closed(self.now, task_id, "unknown" if task.may_have_run else status, code))

    def release(self, task_id: str, task: OpenTask) -> None:
        """Takes the task out of wherever it waits or works."""
        self._observing.pop(task_id, None)
        self._orphans.pop(task_id, None)
        self.awaiting_cards.pop(task_id, None)
        if task.holder:
            self.leases[task.holder].held.discard(task_id)
        elif task.agent:
            self.queues[task.agent].discard(task.request.route, task_id)
        if agent := self.in_flight.discard(task_id):
            self.stir(agent)

    def stir(self, agent: str) -> None:
        self._stirred[agent] = None

    def dispatch(self) -> None:
        """Hands out all that can start. Agents take turns at the dispatchers' room."""
        state, now = self._state, self.now
        while (self._orphans or self._stirred) and self.leases:
            dispatcher = max(self.leases, key=lambda name: self.leases[name].room(now))
            if self.leases[dispatcher].room(now) <= 0:
                return
            if task_id := self._next_to_start():
                self.leases[dispatcher].held.add(task_id)
                self.in_flight.add(task_id, state.tasks[task_id].agent or "")
                self._emit(Dispatched(now, task_id, dispatcher, state.tickets + 1))

    def held_and_barred(self) -> list[str]:
        """Attempts that a dispatcher holds, and that would not be dispatched now."""
        state = self._state
        return [
            task_id
            for lease in self.leases.values()
            for task_id in lease.held
            if not (task := state.tasks[task_id]).may_have_run
            and (task.agent in state.paused or not self._is_permitted(task))
        ]

    def watch_deadline(self, task_id: str, task: OpenTask) -> None:
        if task.request.deadline is not None:
            heappush(self._alarms, (task.request.deadline, task_id))

    def overdue(self, most: int) -> list[str]:
        """The tasks whose deadline, or whose wait for a card, has run out."""
        alarms, tasks = self._alarms, self._state.tasks
        if len(alarms) > 2 * len(tasks) + 1000:
            alarms[:] = sorted({alarm for alarm in alarms if alarm[1] in tasks})
        due: list[str] = []
        while alarms and alarms[0][0] <= self.now and len(due) < most:
            due.append(heappop(alarms)[1])
        return due

    def end_long_waits(self, most: int) -> None:
        state = self._state
        for agent in state.down:
            while most > 0 and (late := self._waited_too_long(agent)):
                most -= len(late)
                for task_id in late:
                    self.close(task_id, "undeliverable", "agent_down")

    def _waited_too_long(self, agent: str) -> list[str]:
        state, late = self._state, []
        since = state.failing_since.get(agent, state.down[agent])
        for task_id in self.queues[agent].heads():
            task = state.tasks[task_id]
            route = state.registry.routes.get(task.request.route)
            if route and self.now - max(since, task.received_at) >= route.max_wait_ms:
                late.append(task_id)
        return late

    def _reason_to_end(self, task: OpenTask) -> tuple[Status, str] | None:
        if task.cancel_requested:
            return "canceled", "canceled"
        if task.request.deadline is not None and task.request.deadline <= self.now:
            return "expired", "deadline"
        return None

    def _has_its_turn(self, task_id: str, task: OpenTask) -> bool:
        conversation = task.request.conversation
        return not conversation or self._state.conversations[conversation].turns[0] == task_id

    def _is_permitted(self, task: OpenTask) -> bool:
        registry = self._state.registry
        if task.revision == registry.revision:
            return True
        terms = compile_request(registry, task.request, task.declined)
        return terms is not None and terms.limits.permit(registry, task.agent)

    def _withdrawal(self, task_id: str, task: OpenTask, agent: str) -> Withdrawn | None:
        state, registry = self._state, self._state.registry
        if not self._is_permitted(task):
            removed = agent not in registry.agents
            return Withdrawn(self.now, task_id, "removed" if removed else "not_permitted")
        if task.equals is None or not state.outage(agent):
            return None
        # An agent registered since the decision was not weighed in it.
        newcomers = registry.peers(agent) if task.revision != registry.revision else ()
        terms = compile_request(registry, task.request, task.declined)
        for other in (*task.equals, *newcomers):
            if terms and other in terms.pool.members and not state.outage(other):
                return Withdrawn(self.now, task_id, "unavailable")
        return None

    def _decide(self, task_id: str, task: OpenTask, observed: Observations) -> None:
        state, registry = self._state, self._state.registry
        self.awaiting_cards.pop(task_id, None)
        route = registry.routes.get(task.request.route)
        if task.declined and route and len(task.declined) >= route.max_attempts:
            return self.close(task_id, "rejected", "declined")
        choice = decide(state, task_id, task.request, observed, task.declined)
        if not isinstance(choice, Choice):
            self._observing[task_id] = observed
            return self.wants.append((task_id, choice))
        if choice.agent is None and task.declined:
            return self.close(task_id, "rejected", "declined")
        if self._held_for_a_card(task_id, task, choice):
            return None
        attempt, number, request = task.attempt + 1, state.decisions + 1, task.request
        self._emit(
            Decided(
                self.now,
                task_id,
                attempt,
                number,
                registry.revision,
                request.route,
                choice,
                observed,
            )
        )
        if choice.agent is None:
            return None
        if len(self.queues[choice.agent]) >= registry.settings.rules.max_queue:
            return self.close(task_id, "undeliverable", "queue_full")
        return self._enqueue(task_id, task, choice.agent, first=False)

    def _held_for_a_card(self, task_id: str, task: OpenTask, choice: Choice) -> bool:
        """A task that fits nobody may be for an agent that has not been reached yet.

        Returns whether the task now waits for one, or has ended waiting.
        """
        registry = self._state.registry
        if not registry.has_unread_card or task.request.pin is not None:
            return False
        route = registry.routes.get(task.request.route)
        if route is None or (choice.agent and choice.method != "fallback"):
            return False
        # With no card read at all, nothing says that the task fits nobody: this is an outage.
        outage = not choice.agent and choice.rejected_counts == (("no_card", len(registry.agents)),)
        wait_ms = route.max_wait_ms
        if not outage:
            wait_ms = min(wait_ms, registry.settings.rules.card_wait_ms)
        if self.now >= (until := task.received_at + wait_ms):
            if outage:
                self.close(task_id, "undeliverable", "no_card")
            return outage
        self.awaiting_cards[task_id] = None
        heappush(self._alarms, (until, task_id))
        return True

    def _enqueue(self, task_id: str, task: OpenTask, agent: str, first: bool) -> None:
        self.queues[agent].add(task.request.route, task_id, first)
        self._stirred[agent] = None

    def _recover(self, task_id: str, task: OpenTask) -> None:
        """An attempt that may have run stays with its agent, whatever happens."""
        agent = self._state.registry.agents.get(task.agent or "")
        if agent is None:
            self.close(task_id, "unknown", "agent_removed")
        elif not task.accepted and agent.idempotent and not self._is_permitted(task):
            self.close(task_id, "unknown", "not_permitted")
        elif task.accepted or agent.name not in self._state.down:
            self.queues[agent.name].discard(task.request.route, task_id)
            self.in_flight.add(task_id, agent.name)
            self._orphans[task_id] = None
        elif ending := self._reason_to_end(task):
            self.close(task_id, *ending)
        else:
            self.release(task_id, task)
            self._enqueue(task_id, task, agent.name, first=True)

    def _next_to_start(self) -> str | None:
        state = self._state
        if self._orphans:
            task_id, _ = self._orphans.popitem(last=False)
            self.advance(task_id)  # a revision may have come while it waited
            return task_id if self._orphans.pop(task_id, False) is None else None
        name, _ = self._stirred.popitem(last=False)
        agent, queue = state.registry.agents.get(name), self.queues[name]
        if not agent or not queue or state.outage(name):
            return None
        if self.in_flight.counts[name] >= agent.concurrency:
            return None
        task_id = queue.pop()
        if queue:
            self._stirred[name] = None
        task = state.tasks[task_id]
        if task.may_have_run or self._reason_to_end(task) or not self._is_permitted(task):
            self.advance(task_id)
            return None
        return task_id
