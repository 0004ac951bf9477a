"""What a coordinator and a strategy server say to each other. Scores run from 0 to 1."""

from typing import Any

from msgspec import Struct

from routebook.schemas.messages import Score, Task


class Candidate(Struct):
    """An agent that required skills and trust domain allow."""

    name: str
    uri: str
    agent_card: dict[str, Any]
    skills: list[str]
    reasoning_modes: list[str]
    cost_class: str
    latency_class: str
    trust_domain: str | None
    relevant: bool  # the built-in discovery would keep it
    available: bool  # neither down nor paused
    scores: Score  # the built-in ones
    confidence: float = 0.0  # the built-in one, were this agent chosen


class Question(Struct, tag="question"):
    task: Task
    route: str
    required_skills: list[str]
    preferred_skills: list[str]
    trust_domain: str | None
    weights: dict[str, float]
    threshold: float
    tiebreaker_model: str | None
    timeout_ms: int
    candidates: list[Candidate]  # the relevant ones first, best first


class Locate(Struct, tag="locate"):
    """Precedes a question of several parts, which a queue group would deal out among servers."""


class ServerSubject(Struct):
    """The subject that reaches one server alone."""

    subject: str


class Answer(Struct, omit_defaults=True):
    ranking: list[tuple[str, float]] = []  # (URI, composite), best first
    decided: bool = False  # if not, the coordinator decides among the ranking
    selected_uri: str | None = None
    confidence: float = 0.0
    reasoning: str = ""
    tiebreaker_tokens: dict[str, int] | None = None
