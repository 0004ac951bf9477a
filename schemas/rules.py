"""Routes and constants, as a revision records them.

Scores are integers, so that every machine computes the same ones: `ONE` stands for 1.0.
Every field is written to the log, so a later change of a default cannot change an old decision.
"""

from typing import Literal

from msgspec import Struct

ONE = 10_000


class Weights(Struct, frozen=True):
    capability_fit: int = ONE
    cost_fit: int = ONE
    latency_fit: int = ONE
    trust_compatibility: int = ONE
    historical_performance: int = ONE


class Tiebreaker(Struct, frozen=True):
    model: str = "claude-sonnet-4-6"
    threshold: int = 1_000
    base_url: str | None = None
    fallback_model: str | None = None
    fallback_base_url: str | None = None
    timeout_ms: int = 10_000


class Route(Struct, frozen=True):
    name: str
    description: str = ""
    required_skills: tuple[str, ...] = ()
    preferred_skills: tuple[str, ...] = ()
    trust_domain: str | None = None
    weights: Weights = Weights()
    tiebreaker: Tiebreaker | None = None
    strategy: str | None = None
    strategy_timeout_ms: int = 5_000
    on_no_match: Literal["unroutable", "llm"] = "unroutable"
    fallback: str | None = None
    max_wait_ms: int = 3_600_000
    max_attempts: int = 3


class Rules(Struct, frozen=True):
    """Every constant that a decision depends on."""

    version: int = 1
    floor: int = 3_000  # a lower fit is not relevant
    margin: int = 200  # nor is one this far below the best
    stay_margin: int = 1_000  # the lead that takes a conversation from its agent
    question_margin: int = 2_000  # the same, while that agent waits for an answer
    clear_lead: int = 1_000  # the composite lead that gives full confidence
    low_fit: int = ONE
    medium_fit: int = 7_000
    high_fit: int = 4_000
    other_domain_fit: int = 5_000
    modes_share: int = 2_000
    history_kept: int = 9_800  # the weight that earlier outcomes keep at each new one
    explore_one_in: int = 20
    tie_size: int = 3
    scores_listed: int = 10
    rejections_listed: int = 20
    conversation_idle_ms: int = 30 * 86_400_000
    card_wait_ms: int = 20_000  # how long a task that fits nobody waits for an unread card
    max_queue: int = 1_000_000  # tasks waiting for one agent


class Matching(Struct, frozen=True):
    model: str = "default"  # or "none", a hub name, or a folder


class Storage(Struct, frozen=True):
    replicas: int = 1
    max_bytes: int | None = None
    content_retention_ms: int | None = None


class Settings(Struct, frozen=True):
    matcher: Matching = Matching()
    storage: Storage = Storage()
    rules: Rules = Rules()
