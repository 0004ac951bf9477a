"""Queues, leases and attempts in flight. A new leader rebuilds them all from the state."""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from routebook.schemas.dispatch import HEARTBEAT_MS, LEASE_MS
from routebook.schemas.subjects import split_id

_SILENCE_MS = HEARTBEAT_MS * 5 // 2

OrderedSet = OrderedDict[str, None]  # an ordered set, quick at both ends


class FairQueue:
    """Tasks that wait for one agent, or the matcher.

    Each producer has a queue on each route, and the queues take turns, so that none is starved.
    """

    def __init__(self) -> None:
        self._queues: OrderedDict[tuple[str, str | None], OrderedSet] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        for queue in self._queues.values():
            yield from queue

    def add(self, route: str, task_id: str, first: bool = False) -> None:
        key = route, split_id(task_id)[0]
        queue = self._queues.get(key) or self._queues.setdefault(key, OrderedSet())
        if task_id not in queue:
            queue[task_id] = None
            self._count += 1
            if first:
                queue.move_to_end(task_id, last=False)

    def discard(self, route: str, task_id: str) -> None:
        queue = self._queues.get(key := (route, split_id(task_id)[0]))
        if queue and task_id in queue:
            del queue[task_id]
            self._count -= 1
            if not queue:
                del self._queues[key]

    def pop(self) -> str:
        key, queue = self._queues.popitem(last=False)
        task_id, _ = queue.popitem(last=False)
        self._count -= 1
        if queue:
            self._queues[key] = queue
        return task_id

    def newest_first(self) -> Iterator[str]:
        for queue in self._queues.values():
            yield from reversed(queue)

    def has_route(self, route: str, producer: str | None = None) -> bool:
        return (route, producer) in self._queues

    def heads(self) -> list[str]:
        """Return the task that has waited longest in each queue."""
        return [next(iter(queue)) for queue in self._queues.values()]


class DispatcherLease:
    """One dispatcher's lease and load. Times are monotonic milliseconds."""

    def __init__(self, capacity: int, now: int) -> None:
        self.capacity = capacity
        self.held: set[str] = set()
        self.draining = False
        self.heard_at: int | None = None
        self.renew(now)

    def renew(self, now: int) -> None:
        self.lease_ends = now + LEASE_MS

    def free_slots(self, now: int) -> int:
        """Return the free slots; 0 if the dispatcher is draining or has missed heartbeats."""
        silent = self.heard_at is None or now - self.heard_at > _SILENCE_MS
        return 0 if self.draining or silent else self.capacity - len(self.held)


class InFlight:
    """The attempts that count against each agent's concurrency."""

    def __init__(self) -> None:
        self._agents: dict[str, str] = {}
        self.counts: Counter[str] = Counter()

    def add(self, task_id: str, agent: str) -> None:
        if task_id not in self._agents:
            self._agents[task_id] = agent
            self.counts[agent] += 1

    def discard(self, task_id: str) -> str | None:
        """Remove an attempt, and return the agent that now has a free slot."""
        if agent := self._agents.pop(task_id, None):
            self.counts[agent] -= 1
        return agent
