"""The tables of `routebook.toml`.

A field is named as in the struct that it fills, and its alias is its key in the file. Defaults
live in those structs alone: here, None means that the key was left out.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictStr, model_validator
from pydantic_core import PydanticCustomError

from routebook.schemas.config_values import (
    Duration,
    File,
    Fraction,
    Grade,
    Header,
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
    one_of,
    whole,
)
from routebook.schemas.hints import did_you_mean
from routebook.schemas.limits import AGENTS, ROUTES


def _mistake(mend: str, key: object = None) -> PydanticCustomError:
    return PydanticCustomError("table", "{mend}", {"mend": mend, "key": key})


class Table(BaseModel):
    model_config = ConfigDict(defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, written: object) -> object:
        if not isinstance(written, Mapping):
            return written
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in written:
            if key not in keys:
                mend = did_you_mean(str(key).lower(), keys) or f"use {', '.join(keys)}"
                raise _mistake(f"is not a known key; {mend}", key)
        return {key: value for key, value in written.items() if value is not None}

    def given(self) -> dict[str, Any]:
        """The keys that were written, as the struct's fields."""
        values = {name: getattr(self, name) for name in self.model_fields_set}
        return {name: v.given() if isinstance(v, Table) else v for name, v in values.items()}


class OAuthTable(Table):
    token_url: Url
    client_id: Label
    client_secret_env: Variable | None = None
    client_secret_file: File | None = None
    scopes: tuple[Label, ...] | None = None
    audience: Label | None = None

    @model_validator(mode="after")
    def _one_secret(self) -> Self:
        if bool(self.client_secret_env) == bool(self.client_secret_file):
            raise _mistake("needs one of client_secret_env and client_secret_file")
        return self


class AgentTable(Table):
    url: Url
    uri: Label | None = None
    card_file: File | None = Field(None, alias="card")
    skills: tuple[Label, ...] | None = None
    examples: tuple[StrictStr, ...] | None = None
    cost_class: Grade | None = None
    latency_class: Grade | None = None
    trust_domain: Name | None = None
    reasoning_modes: tuple[Name, ...] | None = None
    concurrency: Annotated[int, whole(1, 1_000_000)] | None = None
    timeout_ms: Duration | None = Field(None, alias="timeout")
    idempotent: StrictBool | None = None
    token_env: Variable | None = None
    token_file: File | None = None
    headers_env: dict[Header, Variable] | None = None
    headers_file: dict[Header, File] | None = None
    oauth: OAuthTable | None = None
    ca_file: File | None = None
    client_cert: File | None = None
    client_key: File | None = None

    @model_validator(mode="after")
    def _credentials_agree(self) -> Self:
        tokens = [key for key in ("token_env", "token_file", "oauth") if getattr(self, key)]
        if len(tokens) > 1:
            raise _mistake(f"has both {tokens[0]} and {tokens[1]}; keep one")
        if self.client_key and not self.client_cert:
            raise _mistake("has client_key without client_cert; add the certificate")
        return self


class WeightsTable(Table):
    capability_fit: Weight | None = None
    cost_fit: Weight | None = None
    latency_fit: Weight | None = None
    trust_compatibility: Weight | None = None
    historical_performance: Weight | None = None

    @model_validator(mode="after")
    def _something_counts(self) -> Self:
        if all(weight == 0 for _, weight in self):
            raise _mistake("are all 0; make at least one larger")
        return self


class TiebreakerTable(Table):
    model: Label | None = None
    threshold: Fraction | None = None
    base_url: Url | None = None
    fallback_model: Label | None = None
    fallback_base_url: Url | None = None
    timeout_ms: Duration | None = Field(None, alias="timeout")
    max_calls_per_minute: Annotated[int, whole(1, 1_000_000)] | None = None


class RouteTable(Table):
    description: StrictStr | None = None
    required_skills: tuple[Label, ...] | None = None
    preferred_skills: tuple[Label, ...] | None = None
    trust_domain: Name | None = None
    weights: WeightsTable | None = None
    tiebreaker: TiebreakerTable | None = None
    strategy: SubjectName | None = None
    strategy_timeout_ms: Duration | None = Field(None, alias="strategy_timeout")
    on_no_match: Annotated[str, one_of("unroutable", "llm")] | None = None
    fallback: Name | None = None
    max_wait_ms: Wait | None = Field(None, alias="max_wait")
    max_attempts: Annotated[int, whole(1, 100)] | None = None
    on_strategy_failure: Annotated[str, one_of("wait", "builtin")] | None = None
    min_confidence: Fraction | None = None
    on_unsure: Annotated[str, one_of("best", "llm", "fallback", "unroutable")] | None = None
    learn: StrictBool | None = None

    @model_validator(mode="after")
    def _has_an_llm_to_ask(self) -> Self:
        if self.on_no_match == "llm" and not self.tiebreaker:
            raise _mistake(
                'has on_no_match = "llm" and no LLM to ask; '
                'add tiebreaker = { model = "claude-sonnet-4-6" }'
            )
        return self


class MatcherTable(Table):
    model: Model | None = None


class StorageTable(Table):
    replicas: Annotated[int, whole(1, 5)] | None = None
    max_bytes: Size | None = None
    content_retention_ms: Retention = Field(None, alias="content_retention")


class RulesTable(Table):
    floor: Fraction | None = None
    margin: Fraction | None = None
    stay_margin: Fraction | None = None
    question_margin: Fraction | None = None
    clear_lead: Fraction | None = None
    low_fit: Fraction | None = None
    medium_fit: Fraction | None = None
    high_fit: Fraction | None = None
    other_domain_fit: Fraction | None = None
    modes_share: Fraction | None = None
    history_kept: Fraction | None = None
    explore_one_in: Annotated[int, whole(0, 1_000_000)] | None = None
    tie_size: Annotated[int, whole(2, 10)] | None = None
    scores_listed: Annotated[int, whole(1, 100)] | None = None
    rejections_listed: Annotated[int, whole(0, 100)] | None = None
    conversation_idle_ms: Duration | None = Field(None, alias="conversation_idle")
    conversations_kept: Annotated[int, whole(1, 100_000_000)] | None = None
    card_wait_ms: Wait | None = Field(None, alias="card_wait")
    max_queue: Annotated[int, whole(1, 100_000_000)] | None = None


class FileTable(Table):
    agents: dict[Name, AgentTable] = Field(default_factory=dict, max_length=AGENTS)
    routes: dict[SubjectName, RouteTable] = Field(default_factory=dict, max_length=ROUTES)
    matcher: MatcherTable | None = None
    storage: StorageTable | None = None
    rules: RulesTable | None = None
