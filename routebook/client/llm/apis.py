"""The two LLM APIs that the tiebreaker speaks, and which of them a route's settings call for."""

import os
from importlib import import_module
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from routebook.client.llm.prompt import Prompt
from routebook.schemas.choices import Tokens
from routebook.schemas.rules import Tiebreaker

# Enough for a model that thinks before it answers; the answer itself takes about fifty.
_OUTPUT_TOKENS = 2_048
_ANTHROPIC = "api.anthropic.com"


Fault = Literal["refusal", "cut_off", "not_json"]

# After these the text may not follow the schema, even where it can be read.
_ANTHROPIC_FAULTS: dict[str, Fault] = {
    "refusal": "refusal",
    "max_tokens": "cut_off",
    "model_context_window_exceeded": "cut_off",
    "schema_enforcement_failed": "not_json",
}


# For each: the library that signs in, the variable with the region, and the SDK's client.
_CLOUDS = {
    "bedrock": ("boto3", "AWS_REGION", "AsyncAnthropicBedrock"),
    "vertex": ("google.auth", "CLOUD_ML_REGION", "AsyncAnthropicVertex"),
}


class Reply(Struct, frozen=True):
    text: str
    tokens: Tokens | None
    fault: Fault | None


class NoCredentials(Exception):
    """The provider's credentials are missing. The message says what to set."""


class AnthropicModel(Struct, frozen=True):
    name: str
    base_url: str | None
    provider: str = "anthropic"

    @property
    def install(self) -> str:
        return "anthropic" if self.provider == "anthropic" else f"'anthropic[{self.provider}]'"

    def connect(self) -> Any:
        """Return the SDK's client, which finds its own credentials.

        The import blocks for a second.
        """
        import anthropic

        options: dict[str, Any] = {"base_url": self.base_url, "max_retries": 0}
        client: Any
        if self.provider == "anthropic":
            client = anthropic.AsyncAnthropic(**options)
            if not (client.api_key or client.auth_token or client.credentials):
                raise NoCredentials("needs a key; set ANTHROPIC_API_KEY or ANTHROPIC_PROFILE")
        else:
            library, variable, name = _CLOUDS[self.provider]
            import_module(library)
            try:
                client = getattr(anthropic, name)(**options)
            except (ValueError, anthropic.AnthropicError):
                raise NoCredentials(f"needs a region; set {variable}") from None
            if self.provider == "vertex" and not client.project_id:
                raise NoCredentials("needs a project; set ANTHROPIC_VERTEX_PROJECT_ID")
        _ = client.messages  # imports the rest
        return client

    async def complete(self, client: Any, prompt: Prompt) -> Reply:
        message = await client.messages.create(
            model=self.name,
            max_tokens=_OUTPUT_TOKENS,
            system=prompt.system,
            messages=[{"role": "user", "content": prompt.user}],
            output_config={"format": {"type": "json_schema", "schema": prompt.answer_schema}},
        )
        usage, stop = message.usage, message.stop_reason
        read = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        return Reply(
            "".join(block.text for block in message.content or () if block.type == "text"),
            usage and Tokens.of(sum(getattr(usage, n) or 0 for n in read), usage.output_tokens),
            _ANTHROPIC_FAULTS.get(stop),
        )


class OpenAIModel(Struct, frozen=True):
    name: str
    base_url: str | None

    provider = install = "openai"

    def connect(self) -> Any:
        """Return the SDK's client. The import blocks for about a second."""
        if not os.environ.get("OPENAI_API_KEY"):
            raise NoCredentials("needs a key; set OPENAI_API_KEY")
        from openai import AsyncOpenAI

        client = AsyncOpenAI(base_url=self.base_url, max_retries=0)
        _ = client.chat.completions  # imports the rest
        return client

    async def complete(self, client: Any, prompt: Prompt) -> Reply:
        completion = await client.chat.completions.create(
            model=self.name,
            max_completion_tokens=_OUTPUT_TOKENS,
            messages=[
                {"role": "system", "content": prompt.system},
                {"role": "user", "content": prompt.user},
            ],
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "verdict", "strict": True, "schema": prompt.answer_schema},
            },
        )
        usage, choice = completion.usage, completion.choices[0]
        refused = choice.message.refusal or choice.finish_reason == "content_filter"
        return Reply(
            choice.message.content or "",
            usage and Tokens.of(usage.prompt_tokens, usage.completion_tokens),
            "refusal" if refused else "cut_off" if choice.finish_reason == "length" else None,
        )


Model = AnthropicModel | OpenAIModel


def models_of(tiebreaker: Tiebreaker) -> list[Model]:
    """Return the models to ask, in order. A vendor that the route leaves out is never asked."""
    root = tiebreaker.base_url and tiebreaker.base_url.rstrip("/").removesuffix("/v1")
    first = AnthropicModel(tiebreaker.model, root, tiebreaker.provider)
    # One private server may speak both APIs, and its users' tasks are not meant to leave it.
    is_private = first.provider == "anthropic" and urlsplit(root or "").hostname != _ANTHROPIC
    shared = f"{root}/v1" if root and is_private else None
    base_url = tiebreaker.fallback_base_url or os.environ.get("OPENAI_BASE_URL") or shared
    if tiebreaker.fallback_model:
        return [first, OpenAIModel(tiebreaker.fallback_model, base_url)]
    has_key = os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN")
    if has_key or first.provider != "anthropic" or "claude" in first.name.casefold():
        return [first]
    return [first, OpenAIModel(first.name, tiebreaker.fallback_base_url or shared or base_url)]
