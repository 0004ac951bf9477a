"""Which tasks are held for a reviewer, what a reviewer may choose, and the list of held tasks."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import merge
from typing import Literal, NamedTuple

from msgspec.structs import replace

from routebook.routing.compiled import CompiledRequest, compile_request
from routebook.routing.ranking import CandidateRanking
from routebook.routing.state import OpenTask, State
from routebook.schemas.choices import Choice, Request, Review
from routebook.schemas.messages import HoldReason
from routebook.schemas.rules import ONE

DENIED = Choice(None, "review", 0)


def held_if_due(choice: Choice, ranking: CandidateRanking) -> Choice:
    """Turn the choice into a proposal if a reviewer must see it, however it was made."""
    reason = _reason_to_hold(choice, ranking)
    return replace(choice, held=reason) if reason else choice


def _reason_to_hold(choice: Choice, ranking: CandidateRanking) -> HoldReason | None:
    route, agent = ranking.route, choice.agent
    strategy_failed = choice.method == "strategy_failed"
    if strategy_failed and route.on_strategy_failure == "review":
        return "strategy_failed"
    if route.on_unsure == "review" and choice.unsure:
        # A reviewer cannot overrule a strategy that refused the task, or that it must wait for.
        is_barred = ranking.is_refused or (strategy_failed and route.on_strategy_failure == "wait")
        if agent or (ranking.pool.names and not is_barred):
            return "unsure"
    return "approval" if agent and ranking.registry.agents[agent].approval else None


def reviewers_choice(
    state: State, task_id: str, request: Request, declined: tuple[str, ...], review: Review
) -> Choice:
    """Return the reviewer's choice. It has no agent if the task's limits bar the one named."""
    if review.agent is None:
        return DENIED
    compiled = compile_request(state.registry, request, declined)
    if compiled is None or not _allows(compiled, review.agent):
        return Choice(None, "no_candidates", 0)
    ranking = CandidateRanking(state, compiled, task_id)
    ranking.enter([review.agent], others="review")
    return ranking.choose(review.agent, "review", ONE)


def may_choose(state: State, task: OpenTask, agent: str) -> bool:
    """Whether the task's limits let a reviewer send it to the agent."""
    compiled = compile_request(state.registry, task.request, task.declined)
    return compiled is not None and _allows(compiled, agent)


def why_barred(state: State, task: OpenTask, agent: str) -> str:
    """Return a clause that says why `may_choose` is false for a configured agent."""
    compiled = compile_request(state.registry, task.request, task.declined)
    if compiled is None:
        return "its route has been removed"
    skilled, trusted, willing = compiled.limits.narrow(state.registry, frozenset([agent]))
    if not skilled:
        return "the agent lacks a required skill"
    if not trusted:
        return "the agent is in another trust domain"
    return f"it is pinned to {task.request.pin}" if willing else "the agent has declined it"


def _allows(compiled: CompiledRequest, agent: str) -> bool:
    return agent in compiled.pool.members or compiled.permits(agent)


def outcome_of(
    agent: str | None, proposed: str | None
) -> Literal["approved", "redirected", "denied"]:
    return "denied" if agent is None else "approved" if agent == proposed else "redirected"


def lacks_approval(state: State, task: OpenTask) -> bool:
    """Whether the task's agent needs a reviewer's approval that this attempt does not have."""
    agent = state.registry.agents.get(task.agent or "")
    return agent is not None and agent.approval and not task.is_approved


class HeldEntry(NamedTuple):
    number: int  # of the Decision that held it
    task_id: str
    held_at: int  # monotonic


class HeldTasks:
    """The held tasks of each route, oldest first. A new leader rebuilds this from the state."""

    def __init__(self) -> None:
        self._routes: dict[str, list[HeldEntry]] = {}

    def count(self, route: str | None = None) -> int:
        return sum(map(len, self._lists(route)))

    def add(self, route: str, entry: HeldEntry) -> None:
        insort(self._routes.setdefault(route, []), entry)

    def discard(self, route: str, number: int) -> None:
        entries = self._routes.get(route, [])
        if (at := bisect_left(entries, (number,))) < len(entries) and entries[at].number == number:
            del entries[at]
            if not entries:
                del self._routes[route]

    def routes(self) -> list[str]:
        return list(self._routes)

    def after(self, number: int, route: str | None = None) -> Iterator[HeldEntry]:
        """Yield the tasks that a later Decision than `number` held, oldest first."""
        return merge(*(_entries_after(entries, number) for entries in self._lists(route)))

    def _lists(self, route: str | None) -> list[list[HeldEntry]]:
        return list(self._routes.values()) if route is None else [self._routes.get(route, [])]


def _entries_after(entries: list[HeldEntry], number: int) -> Iterator[HeldEntry]:
    return map(entries.__getitem__, range(bisect_left(entries, (number + 1,)), len(entries)))
