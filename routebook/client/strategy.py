"""The classes with which a custom strategy is written."""

from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

from routebook.schemas.errors import InvalidInput
from routebook.schemas.messages import Decision, Score, Task

_DIMENSIONS = Score.__struct_fields__[2:]


@dataclass
class AgentCandidate:
    """An agent, as a strategy sees it. One that you build is known by its `uri` alone."""

    uri: str
    agent_card: dict[str, Any] = field(default_factory=dict)
    skills: list[str] = field(default_factory=list)
    reasoning_modes: list[str] = field(default_factory=list)
    cost_class: str | None = "medium"
    latency_class: str | None = "medium"
    trust_domain: str | None = None
    _: KW_ONLY
    name: str = ""
    available: bool = True  # neither down nor paused
    scores: Score | None = None  # the five built-in dimensions
    composite: float | None = None  # None until it has been scored

    @property
    def agent_uri(self) -> str:
        """JamJet's name for `uri`."""
        return self.uri


class TaskText(str):
    """The task's text, which also has the task's fields: `id`, `metadata`, `parts` and the rest."""

    route: str
    _task: Task

    @classmethod
    def of(cls, text: str, task: Task, route: str) -> Self:
        made = cls(text)
        made._task, made.route = task, route
        return made

    def __getattr__(self, name: str) -> Any:
        if name not in Task.__struct_fields__:
            raise AttributeError(f"a task has no field {name!r}")
        return getattr(self._task, name)


@dataclass
class Consultation:
    """What the built-in stages need to know about the current task, and what they returned."""

    offered: dict[str, AgentCandidate]  # by URI
    relevant: list[str]
    confidences: dict[str, float]  # by URI
    ranked: list[tuple[str, float]] = field(default_factory=list)
    proposal: tuple[Decision, list[AgentCandidate]] | None = None


consultation: ContextVar[Consultation] = ContextVar("consultation")


def _current() -> Consultation:
    if (current := consultation.get(None)) is None:
        raise InvalidInput("the built-in stages work only while a StrategyServer routes a task")
    return current


class CoordinatorStrategy:
    """The base class of a custom strategy. Override any of `discover`, `score` and `decide`.

    A stage that is left out, or returns None, is the built-in one. Whatever a strategy says, the
    coordinator still enforces required skills and trust domain.
    """

    @property
    def allowed_agents(self) -> list[AgentCandidate]:
        """The agents that the task's skills and trust domain allow, whether or not relevant."""
        return [replace(agent) for agent in _current().offered.values()]

    async def discover(
        self,
        task: TaskText,
        required_skills: list[str],
        preferred_skills: list[str],
        trust_domain: str | None,
        context: Any,
    ) -> Any:
        """Return the candidates. Built in: the allowed agents that are relevant to the text."""
        current = _current()
        return [replace(current.offered[uri]) for uri in current.relevant]

    async def score(
        self,
        task: TaskText,
        candidates: list[AgentCandidate],
        weights: dict[str, float],
        context: Any,
    ) -> Any:
        """Rank the candidates. Built in: `composite` is the weighted mean of their `scores`."""
        shares = {dimension: weights.get(dimension, 1.0) for dimension in _DIMENSIONS}
        total = sum(shares.values()) or 1

        def mean(scores: Score | None) -> float:
            weighted = sum(getattr(scores, name, 0) * share for name, share in shares.items())
            return round(weighted / total, 4)

        ranked = [replace(agent, composite=mean(agent.scores)) for agent in candidates]
        ranked.sort(key=lambda agent: -(agent.composite or 0))
        _current().ranked = [(agent.uri, agent.composite or 0.0) for agent in ranked]
        return ranked

    async def decide(
        self,
        task: TaskText,
        top_candidates: list[AgentCandidate],
        threshold: float,
        tiebreaker_model: str | None,
        context: Any,
    ) -> Any:
        """Return a Decision. Built in: one for the first of `top_candidates`.

        If a strategy returns the built-in Decision with its choice unchanged, the coordinator
        decides among those candidates, with the route's tiebreaker.
        """
        leader = top_candidates[0].uri if top_candidates else None
        confidence = _current().confidences.get(leader or "", 0.0)
        decision = Decision(selected_uri=leader, method="structured", confidence=confidence)
        _current().proposal = decision, list(top_candidates)
        return decision
