"""Routes and constants, as a revision records them. Each field is also a key of `routebook.toml`.

Scores are integers, so that every machine computes the same ones: `ONE` stands for 1.0.
Every field is written to the log, so a later change of a default cannot change an old decision.
"""

from functools import cache
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import astuple, fields

from routebook.schemas.clock import DAY_MS, HOUR_MS
from routebook.schemas.config_values import (
    NOT_IN_FILE,
    Duration,
    Fraction,
    Label,
    Model,
    Name,
    Retention,
    Size,
    SubjectName,
    Url,
    Variable,
    Wait,
    Weight,
)
from routebook.schemas.config_values import ONE as ONE
from routebook.schemas.limits import HANDOFF_TURNS
from routebook.schemas.strict import Strict

RULES_VERSION = 2  # routing/versions.py says how the versions differ

_Many = Annotated[int, Meta(ge=1, le=100_000_000)]


@cache
def scaled_fields(kind: type[Struct]) -> frozenset[str]:
    """The fields in which `ONE` stands for 1.0."""
    return frozenset(each.name for each in fields(kind) if each.type in (Fraction, Weight))


class Weights(Strict, frozen=True):
    capability_fit: Weight = ONE
    cost_fit: Weight = ONE
    latency_fit: Weight = ONE
    trust_compatibility: Weight = ONE
    historical_performance: Weight = ONE

    def mistake(self) -> str | None:
        return None if any(astuple(self)) else "are all 0; make at least one larger"


class Tiebreaker(Strict, frozen=True):
    model: Label = "claude-sonnet-4-6"
    provider: Literal["anthropic", "bedrock", "vertex"] = "anthropic"  # who serves `model`
    threshold: Fraction = 1_000
    base_url: Url | None = None
    fallback_model: Label | None = None
    fallback_base_url: Url | None = None
    timeout_ms: Duration = 10_000
    max_calls_per_minute: Annotated[int, Meta(ge=1, le=1_000_000)] = 600


class Route(Strict, frozen=True):
    name: Annotated[str, NOT_IN_FILE]
    description: str = ""
    required_skills: tuple[Label, ...] = ()
    preferred_skills: tuple[Label, ...] = ()
    trust_domain: Name | None = None
    weights: Weights = Weights()
    tiebreaker: Tiebreaker | None = None
    strategy: SubjectName | None = None
    strategy_timeout_ms: Duration = 5_000
    on_no_match: Literal["unroutable", "llm"] = "unroutable"
    fallback: Name | None = None
    max_wait_ms: Wait = HOUR_MS
    max_attempts: Annotated[int, Meta(ge=1, le=100)] = 3
    on_strategy_failure: Literal["wait", "review", "builtin"] = "wait"
    min_confidence: Fraction = 8_000  # a decision below this is unsure
    # None: llm with a tiebreaker, and else best
    on_unsure: Literal["best", "llm", "review", "fallback", "unroutable"] | None = None
    learn: bool = True  # the LLM's and reviewers' choices become examples
    handoff_turns: Annotated[int, Meta(ge=0, le=HANDOFF_TURNS)] = 0  # given to a new agent
    split: bool = False  # a task with several requests becomes one child task for each

    def mistake(self) -> str | None:
        for key in ("on_no_match", "on_unsure"):
            if getattr(self, key) == "llm" and not self.tiebreaker:
                return (
                    f'has {key} = "llm" and no LLM to ask; '
                    'add tiebreaker = { model = "claude-sonnet-4-6" }'
                )
        if self.on_unsure == "fallback" and not self.fallback:
            return 'has on_unsure = "fallback" and no fallback; add fallback = "<agent>"'
        return None


class Rules(Strict, frozen=True):
    """The constants of `decide` that a user can set. `version` fixes all the others."""

    version: Annotated[int, NOT_IN_FILE] = RULES_VERSION
    floor: Fraction = 3_000  # an agent with a lower fit is not relevant
    margin: Fraction = 200  # an agent whose fit is more than this below the best is not relevant
    stay_margin: Fraction = 1_000  # the lead in fit that moves a conversation to another agent
    question_margin: Fraction = 2_000  # the same, while that agent waits for an answer
    clear_lead: Fraction = 1_000  # the composite lead that gives full confidence
    low_fit: Fraction = ONE
    medium_fit: Fraction = 7_000
    high_fit: Fraction = 4_000
    other_domain_fit: Fraction = 5_000
    modes_share: Fraction = 2_000
    history_kept: Fraction = 9_800  # the weight that earlier outcomes keep at each new one
    explore_one_in: Annotated[int, Meta(ge=0, le=1_000_000)] = 20
    sample_one_in: Annotated[int, Meta(ge=0, le=1_000_000)] = 50  # sure tasks that the LLM sees
    tie_size: Annotated[int, Meta(ge=2, le=10)] = 3
    scores_listed: Annotated[int, Meta(ge=1, le=100)] = 10
    rejections_listed: Annotated[int, Meta(ge=0, le=100)] = 20
    conversation_idle_ms: Duration = 30 * DAY_MS
    conversations_kept: _Many = 200_000  # idle ones; the longest idle are forgotten first
    card_wait_ms: Wait = 20_000  # how long a task that fits nobody waits for an unread card
    max_queue: _Many = 1_000_000  # tasks waiting for one agent


class EmbeddingsApi(Strict, frozen=True):
    url: Url  # requests go to this address followed by /embeddings
    name: Label
    token_env: Variable | None = None


class Matching(Strict, frozen=True):
    model: Model | EmbeddingsApi = "default"  # or "none", a hub name, or a folder
    multilingual_model: Model = "default"  # for the texts that the default model cannot read


class Storage(Strict, frozen=True):
    replicas: Annotated[int, Meta(ge=1, le=5)] = 1
    max_bytes: Size | None = None
    content_retention_ms: Retention | None = None


class Settings(Strict, frozen=True):
    matcher: Matching = Matching()
    storage: Storage = Storage()
    rules: Rules = Rules()
