"""Asks an LLM to settle a near tie. Whatever happens, the outcome is a Verdict."""

import asyncio
from collections.abc import Mapping
from typing import Any

import msgspec

from routebook.client.llm.apis import Model, Reply, models_of
from routebook.client.llm.prompt import NONE, Prompt, clip, prompt_for
from routebook.routing.decide import NeedsVerdict
from routebook.routing.registry import Registry
from routebook.schemas.choices import Tokens, Verdict
from routebook.schemas.limits import WORDS_CHARS
from routebook.schemas.messages import Task
from routebook.schemas.rules import Route

CALLS_IN_FLIGHT = 32

_QUEUE_SHARE = 0.5  # of the timeout; a call begun later would be paid for and then abandoned
_FIRST_SHARE = 0.6  # of the time that is left, where a fallback waits behind the first model
_FAULTS = {
    "refusal": "refused to answer",
    "cut_off": "ran out of tokens",
    "not_json": "did not answer with the JSON asked for",
}
_MENDS = {
    401: "check the key",
    403: "check the key",
    404: "check the model's name and base_url",
    429: "the rate limit was reached",
}


class _Answer(msgspec.Struct):
    selected_uri: str | None
    reasoning: str = ""


class _Failure(Exception):
    """Its words are ours: a server's own may quote the key."""

    def __init__(self, code: str, model: Model, words: str) -> None:
        super().__init__(f"{model.name} {words}.")
        self.code = code


class LlmTiebreaker:
    def __init__(self, calls_in_flight: int = CALLS_IN_FLIGHT) -> None:
        self._slots = asyncio.Semaphore(calls_in_flight)
        self._connecting = asyncio.Lock()
        self._clients: dict[Model, Any] = {}

    async def ask(
        self, want: NeedsVerdict, task: Task, route: Route, registry: Registry, waited_s: float = 0
    ) -> tuple[Verdict, str]:
        """The verdict, and the LLM's reasoning or the cause of its failure."""
        failures: list[_Failure] = []
        models = []
        for model in models_of(want.tiebreaker):
            try:
                await self._connect(model)
                models.append(model)
            except _Failure as failure:
                failures.append(failure)
        if not models:
            return _failed(want, failures)

        now, timeout_s = asyncio.get_running_loop().time, want.tiebreaker.timeout_ms / 1000
        deadline = now() + timeout_s - min(waited_s, timeout_s * _QUEUE_SHARE)
        try:
            async with asyncio.timeout(timeout_s * _QUEUE_SHARE - waited_s):
                await self._slots.acquire()
        except TimeoutError:
            return _failed(want, [_Failure("busy", models[0], "has too many ties waiting for it")])
        try:
            prompt = prompt_for(want, task, route, registry)
            picks: dict[str | None, str | None] = {registry.uri_of(n): n for n in want.among}
            if want.may_refuse:
                picks |= {NONE: None, None: None}
            tokens = None
            for model in models:
                share = 1 if model is models[-1] else _FIRST_SHARE
                try:
                    reply = await self._call(model, prompt, (deadline - now()) * share)
                    tokens = _added(tokens, reply.tokens)
                    pick, reasoning = _read(reply, model, picks)
                    return Verdict(want.among, pick, model=model.name, tokens=tokens), reasoning
                except _Failure as failure:
                    failures.append(failure)
            return _failed(want, failures, models[-1].name, tokens)
        finally:
            self._slots.release()

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    async def _connect(self, model: Model) -> None:
        """Precedes the deadline, so that the SDK's import does not fail the first tie."""
        if not model.has_key():
            raise _Failure("no_key", model, f"needs a key; set {model.key_variable}")
        if model in self._clients:
            return
        async with self._connecting:
            try:
                if model not in self._clients:
                    self._clients[model] = await asyncio.to_thread(model.connect)
            except ImportError:
                mend = f"needs its SDK; run pip install {model.install}"
                raise _Failure("not_installed", model, mend) from None
            except Exception as error:
                raise _explained(error, model) from None

    async def _call(self, model: Model, prompt: Prompt, timeout_s: float) -> Reply:
        try:
            async with asyncio.timeout(timeout_s):
                return await model.complete(self._clients[model], prompt)
        except TimeoutError:
            raise _Failure("timeout", model, f"did not answer in {timeout_s:.1f} s") from None
        except Exception as error:  # the SDKs pass on a malformed body as it is
            raise _explained(error, model) from None


def _explained(error: Exception, model: Model) -> _Failure:
    kind = type(error).__name__
    if status := getattr(error, "status_code", None):
        mend = f"; {_MENDS[status]}" if status in _MENDS else ""
        return _Failure(f"http_{status}", model, f"answered with HTTP {status}{mend}")
    if kind in ("APIConnectionError", "APITimeoutError"):
        return _Failure("unreachable", model, "could not be reached")
    return _Failure("error", model, f"could not be asked, or its reply not read ({kind})")


def _read(
    reply: Reply, model: Model, picks: Mapping[str | None, str | None]
) -> tuple[str | None, str]:
    if reply.fault:
        raise _Failure(reply.fault, model, _FAULTS[reply.fault])
    # Where a server does not enforce the schema, a model tends to fence its JSON as Markdown.
    try:
        text = reply.text.strip().removeprefix("```json").strip("`")
        answer = msgspec.json.decode(text, type=_Answer)
    except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError, AttributeError):
        raise _Failure("not_json", model, _FAULTS["not_json"]) from None
    # Anthropic's structured outputs do not keep the letter case of an enum's values.
    said = answer.selected_uri
    alike = [uri for uri in picks if uri and said and uri.casefold() == said.casefold()]
    if said not in picks and len(alike) != 1:
        raise _Failure("outside_tie", model, "picked an agent that it was not offered")
    return picks[said if said in picks else alike[0]], clip(answer.reasoning, WORDS_CHARS)


def _added(spent: Tokens | None, more: Tokens | None) -> Tokens | None:
    if spent and more:
        return Tokens(spent.input + more.input, spent.output + more.output)
    return spent or more


def _failed(
    want: NeedsVerdict,
    failures: list[_Failure],
    model: str | None = None,
    tokens: Tokens | None = None,
) -> tuple[Verdict, str]:
    verdict = Verdict(want.among, failure=failures[-1].code, model=model, tokens=tokens)
    return verdict, " ".join(map(str, failures))
