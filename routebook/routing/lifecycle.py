"""Takes each task from Received to a dispatcher, or closes it without an agent's answer."""

from collections import defaultdict
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import islice, takewhile

from msgspec.structs import replace

from routebook.routing.breaker import Breaker
from routebook.routing.children import JOINED, joined_status
from routebook.routing.compiled import compile_request
from routebook.routing.decide import Needs, decide
from routebook.routing.queues import DispatcherLease, FairQueue, InFlight, OrderedSet
from routebook.routing.review import HeldEntry, HeldTasks, lacks_approval
from routebook.routing.state import Hold, OpenTask, Split, State
from routebook.schemas.choices import (
    UNKNOWN_NAME,
    Advice,
    Choice,
    Match,
    Observations,
    Request,
    Review,
    Verdict,
)
from routebook.schemas.events import (
    CancelRequested,
    Closed,
    Decided,
    Dispatched,
    Event,
    RequestUpdated,
    Withdrawn,
)
from routebook.schemas.messages import Status
from routebook.schemas.rules import Route

_NOTHING_OBSERVED = Observations()


class Lifecycle:
    """Moves tasks forward. `advance` takes one as far as it can go now, and is always safe to call.

    `now` is the wall clock, for deadlines and logged times. Every duration uses `monotonic`.
    """

    def __init__(
        self, state: State, emit: Callable[[Event], None], now: int, monotonic: int
    ) -> None:
        self._state, self._emit, self.now, self.monotonic = state, emit, now, monotonic
        self.needs: list[tuple[str, Needs]] = []
        self.queues: defaultdict[str, FairQueue] = defaultdict(FairQueue)
        self.in_flight = InFlight()
        self.last_ticket: int | None = None  # storage has space for answers up to this ticket
        self.leases = {
            name: DispatcherLease(capacity, monotonic)
            for name, capacity in state.dispatchers.items()
        }
        self.breakers: defaultdict[str, Breaker] = defaultdict(Breaker)
        self.to_reread = OrderedSet()  # tasks that wait for a Reread
        self.awaiting_cards: dict[str, None] = {}
        self.held = HeldTasks()
        self._observing: dict[str, Observations] = {}
        self._to_recover = OrderedSet()  # tasks that may have run; a dispatcher must find out
        self._woken = OrderedSet()  # agents that may be able to start a task
        self._deadlines: list[tuple[int, str]] = []
        self._card_waits: list[tuple[int, str]] = []
        self._read_under: dict[str, int] = {}  # task with an unknown name: revision
        # Logged times, converted once, so that a later step of the wall clock changes nothing.
        self._received_at: dict[str, int] = {}
        self._started_at: dict[str, int] = {}
        self._failing_since = {
            name: self._to_monotonic(since) for name, since in state.failing_since.items()
        }
        for name in state.faults:
            self.breakers[name].open(monotonic)
        for task_id, task in state.tasks.items():
            self._start_timers(task_id, task)
            if task.started_at:
                self._started_at[task_id] = self._not_before_arrival(task_id, task.started_at)
            if task.holder:
                self.leases[task.holder].held.add(task_id)
            if task.agent and (task.holder or task.may_have_run):
                self.in_flight.add(task_id, task.agent)
        holds = ((t.hold.number, name, t.hold) for name, t in state.tasks.items() if t.hold)
        for _, task_id, hold in sorted(holds):
            self._note_hold(task_id, hold)

    def admit(self, task_id: str, task: OpenTask) -> None:
        """Start on a task that has just been received."""
        self._start_timers(task_id, task)
        if _has_unknown_name(task.request):
            self._read_under[task_id] = self._state.registry.revision
        self.advance(task_id)

    def forget(self, task_id: str, task: OpenTask) -> None:
        """Drop all that is kept for a task that has its Result."""
        self.release(task_id, task)
        self._received_at.pop(task_id, None)
        self._started_at.pop(task_id, None)
        self._read_under.pop(task_id, None)

    def advance(self, task_id: str, first: bool = False) -> None:
        task = self._state.tasks.get(task_id)
        if task is None or task.closed or task.holder:
            return
        if task.may_have_run:
            self._recover(task_id, task)
        elif task.split:
            self._follow_children(task_id, task, task.split)
        elif final_status := self._reason_to_end(task):
            self.close(task_id, *final_status)
        elif task.hold:
            return
        elif task.agent is None:
            if self._has_its_turn(task_id, task) and task_id not in self._observing:
                self._decide(task_id, task, _NOTHING_OBSERVED)
        elif withdrawal := self._withdrawal(task_id, task, task.agent):
            self.withdraw(withdrawal)
        else:
            self._enqueue(task_id, task, task.agent, first)

    def cancel(self, task_id: str) -> None:
        task = self._state.tasks.get(task_id)
        if task and not task.closed and not task.cancel_requested:
            self._emit(CancelRequested(self.now, task_id))
            self.advance(task_id)

    def withdraw(self, event: Withdrawn) -> None:
        """Take a task out of its agent's queue, and decide it again."""
        task = self._state.tasks[event.task]
        self.release(event.task, task)
        self._emit(event)
        self._decide(event.task, task, _NOTHING_OBSERVED)

    def update_request(self, task_id: str, request: Request) -> None:
        if task_id in self.to_reread:
            del self.to_reread[task_id]
            self._read_under[task_id] = self._state.registry.revision
            if request != self._state.tasks[task_id].request:
                self._emit(RequestUpdated(self.now, task_id, request))
            self.advance(task_id)

    def take_answer(self, task_id: str, answer: Match | Verdict | Advice, revision: int) -> None:
        observed = self._observing.pop(task_id, None)
        if observed is None:
            return
        if isinstance(answer, Verdict):
            observed = replace(observed, verdict=answer)
        elif isinstance(answer, Advice):
            observed = replace(observed, advice=answer)
        elif revision == self._state.registry.revision:  # else the cards have changed: ask again
            observed = Observations(answer, observed.advice, observed.verdict)
        if advice := observed.advice:
            named = {advice.pick, *(name for name, _ in advice.ranking)} - {None, UNKNOWN_NAME}
            if not named <= self._state.registry.agents.keys():  # one was removed since: ask again
                observed = replace(observed, advice=None)
        self._decide(task_id, self._state.tasks[task_id], observed)

    def needs_of(self, task_id: str) -> Choice | Needs | None:
        """Return the observation that the task's decision waits for, if there is one."""
        task, observed = self._state.tasks[task_id], self._observing.get(task_id)
        if observed is None:
            return None
        return decide(self._state, task_id, task.request, observed, task.declined)

    def review(self, task_id: str, review: Review) -> None:
        """Decide a held task as its reviewer says. A choice outside its limits changes nothing."""
        self.advance(task_id)  # its deadline may have passed
        task = self._state.tasks.get(task_id)
        if task is None or not task.hold or review.request in task.reviews:
            return
        observed = Observations(review=review)
        choice = decide(self._state, task_id, task.request, observed, task.declined)
        if isinstance(choice, Choice) and choice.method == "review":
            self.release(task_id, task)
            self._record(task_id, task, choice, observed)

    def max_wait_ms(self, route: str) -> int:
        """Return the route's max_wait, or the default if the route has been removed."""
        return (self._state.registry.routes.get(route) or Route(route)).max_wait_ms

    def close(self, task_id: str, status: Status, code: str) -> None:
        task = self._state.tasks[task_id]
        self.release(task_id, task)
        self._emit(Closed(self.now, task_id, "unknown" if task.may_have_run else status, code))

    def release(self, task_id: str, task: OpenTask) -> None:
        """Take the task out of every queue, and free its slots."""
        self._observing.pop(task_id, None)
        self.to_reread.pop(task_id, None)
        self._to_recover.pop(task_id, None)
        self.awaiting_cards.pop(task_id, None)
        if task.hold:
            self.held.discard(task.request.route, task.hold.number)
        elif task.holder:
            self.leases[task.holder].held.discard(task_id)
        elif task.agent:
            self.queues[task.agent].discard(task.request.route, task_id)
        if agent := self.in_flight.discard(task_id):
            self.breakers[agent].note_end(task_id)
            self.wake(agent)

    def wake(self, agent: str) -> None:
        self._woken[agent] = None

    def dispatch(self) -> None:
        """Dispatch every task that can start. Agents take turns at the dispatchers' free slots."""
        state, now = self._state, self.monotonic
        while (self._to_recover or self._woken) and self.leases:
            if self.last_ticket is not None and state.tickets >= self.last_ticket:
                return
            dispatcher = max(self.leases, key=lambda name: self.leases[name].free_slots(now))
            if self.leases[dispatcher].free_slots(now) <= 0:
                return
            if task_id := self._next_to_start():
                self.leases[dispatcher].held.add(task_id)
                task = state.tasks[task_id]
                self.in_flight.add(task_id, task.agent or "")
                if not task.may_have_run:
                    self._started_at[task_id] = now
                    self.breakers[task.agent or ""].note_start(task_id, now)
                self._emit(Dispatched(self.now, task_id, dispatcher, state.tickets + 1))

    def has_free_slot(self, name: str) -> bool:
        concurrency = self._state.registry.agents[name].concurrency
        return self.breakers[name].allows(self.in_flight.counts[name], concurrency, self.monotonic)

    def running_ms(self, task_id: str) -> int:
        """Return the time since the task's attempt was first dispatched."""
        return self.monotonic - self._started_at.get(task_id, self.monotonic)

    def note_outage(self, agent: str) -> None:
        """Note when an agent began to fail. Call this before emitting its AgentWentDown."""
        if agent not in self._state.failing_since:
            self._failing_since[agent] = self.monotonic

    def alternatives(self, task_id: str) -> list[str]:
        """Return the other agents that are up, and that a new decision might give the task to."""
        state, registry = self._state, self._state.registry
        task = state.tasks[task_id]
        if task.equals is None or task.may_have_run or task.agent not in registry.agents:
            return []
        # An agent registered since the decision was not weighed in it.
        newcomers = registry.peers(task.agent) if task.revision != registry.revision else ()
        compiled = compile_request(registry, task.request, task.declined)
        allowed = compiled.pool.members if compiled else ()
        return [n for n in (*task.equals, *newcomers) if n in allowed and not state.outage(n)]

    def attempts_to_recall(self) -> list[str]:
        """Return the attempts that a dispatcher holds, and that would not be dispatched now."""
        state = self._state
        return [
            task_id
            for lease in self.leases.values()
            for task_id in lease.held
            if not (task := state.tasks[task_id]).may_have_run
            and (state.outage(task.agent or "") or not self._is_permitted(task))
        ]

    def overdue(self, most: int) -> list[str]:
        """Return the tasks whose deadline, or whose wait for a card, has run out."""
        tasks = self._state.tasks
        due: list[str] = []
        for timers, now in ((self._deadlines, self.now), (self._card_waits, self.monotonic)):
            if len(timers) > 2 * len(tasks) + 1000:
                timers[:] = sorted({timer for timer in timers if timer[1] in tasks})
            while timers and timers[0][0] <= now and len(due) < most:
                due.append(heappop(timers)[1])
        return due

    def end_long_waits(self, most: int) -> None:
        state = self._state
        for agent in state.down:
            while most > 0 and (late := self._waited_too_long(agent)):
                most -= len(late)
                for task_id in late:
                    self.close(task_id, "undeliverable", "agent_down")
        for route in self.held.routes():
            for task_id in self._unreviewed(route, most):
                most -= 1
                self.close(task_id, "undeliverable", "not_reviewed")

    def _follow_children(self, task_id: str, task: OpenTask, split: Split) -> None:
        """Pass a cancel on to a split task's children, and close it once they have all ended."""
        for child in split.children if task.cancel_requested else ():
            self.cancel(child.task)
        if status := joined_status(split):
            self.close(task_id, status, JOINED)

    def _unreviewed(self, route: str, most: int) -> list[str]:
        """Return the route's tasks that have been held for its max_wait."""
        latest = self.monotonic - self.max_wait_ms(route)
        late = takewhile(lambda entry: entry.held_at <= latest, self.held.after(0, route))
        return [entry.task_id for entry in islice(late, max(0, most))]

    def _note_hold(self, task_id: str, hold: Hold) -> None:
        entry = HeldEntry(hold.number, task_id, self._not_before_arrival(task_id, hold.at))
        self.held.add(self._state.tasks[task_id].request.route, entry)

    def _start_timers(self, task_id: str, task: OpenTask) -> None:
        self._received_at[task_id] = self._to_monotonic(task.received_at)
        if task.request.deadline is not None:
            heappush(self._deadlines, (task.request.deadline, task_id))

    def _to_monotonic(self, logged_at: int) -> int:
        return self.monotonic - max(0, self.now - logged_at)

    def _not_before_arrival(self, task_id: str, logged_at: int) -> int:
        """Convert a time that a leader logged. Its clock may have been behind that of NATS."""
        return max(self._to_monotonic(logged_at), self._received_at[task_id])

    def _waited_too_long(self, agent: str) -> list[str]:
        state, late = self._state, []
        since = self._failing_since.setdefault(agent, self.monotonic)
        for task_id in self.queues[agent].heads():
            task = state.tasks[task_id]
            route = state.registry.routes.get(task.request.route)
            waited_ms = self.monotonic - max(since, self._received_at[task_id])
            if route and waited_ms >= route.max_wait_ms:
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
        """Whether the task may be sent to its agent now. Every dispatch is checked by this."""
        registry = self._state.registry
        if lacks_approval(self._state, task):
            return False
        if task.revision == registry.revision:
            return True
        compiled = compile_request(registry, task.request, task.declined)
        return compiled is not None and compiled.limits.permit(registry, task.agent)

    def _withdrawal(self, task_id: str, task: OpenTask, agent: str) -> Withdrawn | None:
        state, registry = self._state, self._state.registry
        if lacks_approval(state, task):
            return Withdrawn(self.now, task_id, "needs_approval")
        if not self._is_permitted(task):
            removed = agent not in registry.agents
            return Withdrawn(self.now, task_id, "removed" if removed else "not_permitted")
        if state.outage(agent) and self.alternatives(task_id):
            return Withdrawn(self.now, task_id, "unavailable")
        return None

    def _decide(self, task_id: str, task: OpenTask, observed: Observations) -> None:
        state, registry = self._state, self._state.registry
        self.awaiting_cards.pop(task_id, None)
        if _has_unknown_name(task.request) and self._read_under.get(task_id) != registry.revision:
            self.to_reread[task_id] = None
            return None
        route = registry.routes.get(task.request.route)
        if task.declined and route and len(task.declined) >= route.max_attempts:
            return self.close(task_id, "rejected", "declined")
        choice = decide(state, task_id, task.request, observed, task.declined)
        if not isinstance(choice, Choice):
            self._observing[task_id] = observed
            return self.needs.append((task_id, choice))
        if task.declined and choice.ends_task:
            return self.close(task_id, "rejected", "declined")
        if self._awaits_a_card(task_id, task, choice):
            return None
        return self._record(task_id, task, choice, observed)

    def _record(self, task_id: str, task: OpenTask, choice: Choice, observed: Observations) -> None:
        """Log the decision, and put the task where it then waits."""
        state, registry = self._state, self._state.registry
        request, numbers = task.request, (task.attempt + 1, state.decisions + 1, registry.revision)
        self._emit(
            Decided(self.now, task_id, *numbers, request.route, choice, observed, task.parent)
        )
        max_queue = registry.settings.rules.max_queue
        if task.hold:
            if self.held.count(request.route) >= max_queue:
                return self.close(task_id, "undeliverable", "review_queue_full")
            return self._note_hold(task_id, task.hold)
        if choice.agent is None:
            return None
        if len(self.queues[choice.agent]) >= max_queue:
            return self.close(task_id, "undeliverable", "queue_full")
        return self._enqueue(task_id, task, choice.agent, first=False)

    def _awaits_a_card(self, task_id: str, task: OpenTask, choice: Choice) -> bool:
        """Hold back a task that fits no agent while some agent's card is still unread.

        Return whether the task now waits for that card, or has been closed after waiting.
        """
        registry = self._state.registry
        if not registry.has_unread_card or task.request.pin is not None:
            return False
        route = registry.routes.get(task.request.route)
        if route is None or choice.children or (choice.agent and choice.method != "fallback"):
            return False
        # With no card read at all, nothing says that the task fits nobody: this is an outage.
        outage = not choice.agent and choice.rejected_counts == (("no_card", len(registry.agents)),)
        wait_ms = route.max_wait_ms
        if not outage:
            wait_ms = min(wait_ms, registry.settings.rules.card_wait_ms)
        if self.monotonic >= (until := self._received_at[task_id] + wait_ms):
            if outage:
                self.close(task_id, "undeliverable", "no_card")
            return outage
        self.awaiting_cards[task_id] = None
        heappush(self._card_waits, (until, task_id))
        return True

    def _enqueue(self, task_id: str, task: OpenTask, agent: str, first: bool) -> None:
        self.queues[agent].add(task.request.route, task_id, first)
        self._woken[agent] = None

    def _recover(self, task_id: str, task: OpenTask) -> None:
        """Queue an attempt that may have run for recovery. It always stays with its agent."""
        agent = self._state.registry.agents.get(task.agent or "")
        if agent is None:
            self.close(task_id, "unknown", "agent_removed")
        elif not task.accepted and agent.idempotent and not self._is_permitted(task):
            self.close(task_id, "unknown", "not_permitted")
        elif task.accepted or agent.name not in self._state.down:
            self.queues[agent.name].discard(task.request.route, task_id)
            self.in_flight.add(task_id, agent.name)
            self._to_recover[task_id] = None
        elif final_status := self._reason_to_end(task):
            self.close(task_id, *final_status)
        else:
            self.release(task_id, task)
            self._enqueue(task_id, task, agent.name, first=True)

    def _next_to_start(self) -> str | None:
        state = self._state
        if self._to_recover:
            task_id, _ = self._to_recover.popitem(last=False)
            self.advance(task_id)  # a revision may have come while it waited
            return task_id if self._to_recover.pop(task_id, False) is None else None
        name, _ = self._woken.popitem(last=False)
        agent, queue = state.registry.agents.get(name), self.queues[name]
        if not agent or not queue or state.outage(name) or not self.has_free_slot(name):
            return None
        task_id = queue.pop()
        if queue:
            self._woken[name] = None
        task = state.tasks[task_id]
        if task.may_have_run or self._reason_to_end(task) or not self._is_permitted(task):
            self.advance(task_id)
            return None
        return task_id


def _has_unknown_name(request: Request) -> bool:
    """Whether the task limits its routing by a name that a later revision may make known."""
    return UNKNOWN_NAME in (*request.required_skills, request.trust_domain, request.pin)
