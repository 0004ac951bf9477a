"""The two LLM APIs that the tiebreaker speaks, and which of them a route's settings call for."""

import os
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from routebook.client.llm.prompt import Prompt
from routebook.schemas.choices import Tokens
from routebook.schemas.rules import Tiebreaker

# Room for a model that thinks before it answers; the answer itself takes about fifty.
_OUTPUT_TOKENS = 2_048


Fault = Literal["refusal", "cut_off", "not_json"]

# After these the text may not follow the schema, even where it can be read.
_ANTHROPIC_FAULTS: dict[str, Fault] = {
    "refusal": "refusal",
    "max_tokens": "cut_off",
    "model_context_window_exceeded": "cut_off",
    "schema_enforcement_failed": "not_json",
}


class Reply(Struct, frozen=True):
    text: str
    tokens: Tokens | None
    fault: Fault | None


class AnthropicModel(Struct, frozen=True):
    name: str
    base_url: str | None

    key_variable = "ANTHROPIC_API_KEY"
    install = "anthropic"

    def has_key(self) -> bool:
        return bool(os.environ.get(self.key_variable) or os.environ.get("ANTHROPIC_AUTH_TOKEN"))

    def connect(self) -> Any:
        """Blocks for about a second, on the import."""
        from anthropic import AsyncAnthropic

        client = AsyncAnthropic(base_url=self.base_url, max_retries=0)
        _ = client.messages  # imports the rest
        return client

    async def complete(self, client: Any, prompt: Prompt) -> Reply:
        message = await client.messages.create(
            model=self.name,
            max_tokens=_OUTPUT_TOKENS,
            system=prompt.system,
            messages=[{"role": "user", "content": prompt.user}],
            output_config={"format": {"type": "json_schema", "schema": prompt.schema}},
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

    key_variable = "OPENAI_API_KEY"
    install = "openai"

    def has_key(self) -> bool:
        return bool(os.environ.get(self.key_variable))

    def connect(self) -> Any:
        """Blocks for about a second, on the import."""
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
                "json_schema": {"name": "verdict", "strict": True, "schema": prompt.schema},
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
    """In the order in which they are asked. A task goes to no vendor that the route left out."""
    root = tiebreaker.base_url and tiebreaker.base_url.rstrip("/").removesuffix("/v1")
    first = AnthropicModel(tiebreaker.model, root)
    # One private server may speak both APIs, and its users' tasks are not meant to leave it.
    shared = f"{root}/v1" if root and urlsplit(root).hostname != "api.anthropic.com" else None
    base_url = tiebreaker.fallback_base_url or os.environ.get("OPENAI_BASE_URL") or shared
    if tiebreaker.fallback_model:
        return [first, OpenAIModel(tiebreaker.fallback_model, base_url)]
    if first.has_key() or "claude" in first.name.casefold():
        return [first]
    return [first, OpenAIModel(first.name, tiebreaker.fallback_base_url or shared or base_url)]
