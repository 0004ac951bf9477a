"""Finds waiting tasks that an idle equal agent could start now. The machine decides them again."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

from routebook.routing.lifecycle import Lifecycle
from routebook.routing.sharing import most_reliable
from routebook.routing.state import State

_MOVE_DELAY_MS = 500  # a move costs a second Decision, so a brief imbalance is left alone
_LONGEST_PAUSE_MS = 60_000
_AGENTS_PER_TICK = 16
_MOST_MOVES = 256  # from one queue at a time


@dataclass
class _Backlog:
    due_at: int = 0
    has_idle_equal: bool = False  # at the last look
    batch: int = 1  # grows while moves succeed
    pause_ms: int = _MOVE_DELAY_MS  # grows while they fail
    moving: tuple[str, ...] = ()


class Rebalancer:
    """Picks tasks to decide again. It starts with one, as `decide` may choose the same agent."""

    def __init__(self, state: State, lifecycle: Lifecycle) -> None:
        self._state, self._lifecycle = state, lifecycle
        self._backlogs: defaultdict[str, _Backlog] = defaultdict(_Backlog)

    def tasks_to_move(self) -> list[str]:
        state, now = self._state, self._lifecycle.monotonic
        if not state.registry.behavior.equal_agents_share_load:
            return []
        busy = {n for n, queue in self._lifecycle.queues.items() if queue and not state.outage(n)}
        for name in self._backlogs.keys() - busy:
            if self._backlogs[name].due_at <= now:
                del self._backlogs[name]
        due = sorted((self._backlogs[name].due_at, name) for name in busy & state.registry.names)
        names = [name for due_at, name in due[:_AGENTS_PER_TICK] if due_at <= now]
        return [task_id for name in names for task_id in self._look_at(name, now)]

    def _look_at(self, name: str, now: int) -> tuple[str, ...]:
        state, backlog = self._state, self._backlogs[name]
        backlog.due_at = now
        if moved := [state.tasks[task_id] for task_id in backlog.moving if task_id in state.tasks]:
            is_deciding = any(not (task.agent or task.closed or task.split) for task in moved)
            if is_deciding and backlog.has_idle_equal:
                backlog.has_idle_equal, backlog.due_at = False, now + _MOVE_DELAY_MS
                return ()
            if all(task.agent == name for task in moved):
                pause_ms = min(4 * backlog.pause_ms, _LONGEST_PAUSE_MS)
                self._backlogs[name] = _Backlog(now + pause_ms, pause_ms=pause_ms)
                return ()
        if backlog.moving:
            backlog.batch, backlog.moving = min(4 * backlog.batch, _MOST_MOVES), ()
        idle, had_idle_equal = self._idle_equals(name), backlog.has_idle_equal
        backlog.has_idle_equal = bool(idle)
        if idle and had_idle_equal:
            backlog.moving = self._movable(name, idle, backlog.batch)
        if not backlog.moving:
            backlog.due_at = now + _MOVE_DELAY_MS
        return backlog.moving

    def _idle_equals(self, name: str) -> set[str]:
        state, lifecycle = self._state, self._lifecycle
        agents = state.registry.agents
        busy = agents[name]
        if busy.share is not None or lifecycle.has_free_slot(name):
            return set()
        idle = [
            other
            for other in state.registry.peers(name)
            if (agent := agents[other]).share is None
            and (agent.cost_class, agent.latency_class) == (busy.cost_class, busy.latency_class)
            and not state.outage(other)
            and not lifecycle.queues.get(other)
            and lifecycle.has_free_slot(other)
        ]
        return set(most_reliable(state, [name, *idle])) - {name}

    def _movable(self, name: str, idle: set[str], most: int) -> tuple[str, ...]:
        """Return the newest tasks that may move, up to half of the queue."""
        queue = self._lifecycle.queues[name]
        newest = islice(queue.newest_first(), 2 * _MOST_MOVES)
        movable = (t for t in newest if not idle.isdisjoint(self._lifecycle.alternatives(t)))
        return tuple(islice(movable, min(most, (len(queue) + 1) // 2)))
