"""Asks an LLM about a near tie or an unsure task. Whatever happens, the outcome is a Verdict."""

import asyncio
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from routebook.client.llm.apis import Model, NoCredentials, Reply, models_of
from routebook.client.llm.prompt import NONE, Prompt, clip, prompt_for
from routebook.routing.decide import NeedsVerdict
from routebook.routing.registry import Registry
from routebook.schemas.choices import Tokens, Verdict
from routebook.schemas.clock import now_ms
from routebook.schemas.limits import CHILDREN, WORDS_CHARS
from routebook.schemas.messages import Task
from routebook.schemas.rules import Route
from routebook.schemas.turns import Turn

CALLS_IN_FLIGHT = 32
_RECONNECT_S = 5
_REQUESTS_CHARS = 64_000  # of all rewritten requests together

_QUEUE_SHARE = 0.5  # of the timeout; a call begun later would be paid for and then abandoned
_FIRST_SHARE = 0.6  # of the time that is left, where a fallback waits behind the first model
_FAULTS = {
    "refusal": "refused to answer",
    "cut_off": "ran out of tokens",
    "not_json": "did not answer with the JSON asked for",
}
_FIXES = {
    401: "check the key",
    403: "check the key",
    404: "check the model's name and base_url",
    429: "the rate limit was reached",
}


class LlmCall(msgspec.Struct):
    """One request to a model, for tracing."""

    provider: str
    model: str
    started_at: int
    tokens: Tokens | None = None
    failure: str | None = None  # a code


class _ModelJson(msgspec.Struct):
    selected_uri: str | None
    reasoning: str | None = None
    requests: list[str] | None = None


class LlmAnswer(NamedTuple):
    """A verdict, with the words that the log may not hold."""

    verdict: Verdict
    words: str = ""  # the LLM's reasoning, or the cause of its failure
    requests: Sequence[str] = ()  # each rewritten to stand alone, if the text has several


class _LlmFailure(Exception):
    """A failed call. The message is our own, because a server's may quote the key."""

    def __init__(self, code: str, model: Model, cause: str) -> None:
        super().__init__(f"{model.name} {cause}.")
        self.code = code


class LlmTiebreaker:
    def __init__(self, calls_in_flight: int = CALLS_IN_FLIGHT) -> None:
        self._slots = asyncio.Semaphore(calls_in_flight)
        self._connecting = asyncio.Lock()
        self._clients: dict[Model, Any] = {}
        self._connect_failures: dict[Model, tuple[_LlmFailure, float]] = {}
        self._calls = defaultdict[str, deque[float]](deque)  # by route: when each was made

    async def ask(
        self,
        needs: NeedsVerdict,
        task: Task,
        route: Route,
        registry: Registry,
        waited_s: float = 0,
        turns: Sequence[Turn] = (),
        on_call: Callable[[LlmCall], None] | None = None,
    ) -> LlmAnswer:
        """Ask each model in turn until one answers. `on_call` gets each request that has ended."""
        failures: list[_LlmFailure] = []
        models = []
        for model in models_of(needs.tiebreaker):
            try:
                await self._connect(model)
                models.append(model)
            except _LlmFailure as failure:
                failures.append(failure)
        if not models:
            return _failed(needs, failures)

        now, timeout_s = asyncio.get_running_loop().time, needs.tiebreaker.timeout_ms / 1000
        deadline = now() + timeout_s - min(waited_s, timeout_s * _QUEUE_SHARE)
        try:
            async with asyncio.timeout(timeout_s * _QUEUE_SHARE - waited_s):
                await self._slots.acquire()
        except TimeoutError:
            return _failed(needs, [_LlmFailure("busy", models[0], "has too many tasks waiting")])
        try:
            if not self._is_within_rate(route.name, needs.tiebreaker.max_calls_per_minute):
                return LlmAnswer(Verdict(needs.among, failure="rate_limited"))
            prompt = prompt_for(needs, task, route, registry, turns)
            picks: dict[str | None, str | None] = {registry.uri_of(n): n for n in needs.among}
            if needs.may_refuse:
                picks |= {NONE: None, None: None}
            tokens = None
            for model in models:
                share = 1 if model is models[-1] else _FIRST_SHARE
                call = LlmCall(model.provider, model.name, now_ms())
                try:
                    reply = await self._call(model, prompt, (deadline - now()) * share)
                    call.tokens = reply.tokens
                    tokens = _added(tokens, reply.tokens)
                    verdict = Verdict(needs.among, model=model.name, tokens=tokens)
                    return _completed(verdict, _read(reply, model), model, prompt, picks)
                except _LlmFailure as failure:
                    call.failure = failure.code
                    failures.append(failure)
                finally:
                    if on_call:
                        on_call(call)
            return _failed(needs, failures, models[-1].name, tokens)
        finally:
            self._slots.release()

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    async def _connect(self, model: Model) -> None:
        """Make the model's client. This runs before the timeout starts, as the import is slow."""
        if model in self._clients:
            return
        async with self._connecting:
            if model in self._clients:
                return
            failure, failed_at = self._connect_failures.get(model, (None, 0.0))
            if failure is None or time.monotonic() - failed_at > _RECONNECT_S:
                try:
                    self._clients[model] = await asyncio.to_thread(model.connect)
                    return
                except Exception as error:
                    failure = _explained(error, model)
                    self._connect_failures[model] = failure, time.monotonic()
            raise failure.with_traceback(None)

    def _is_within_rate(self, route: str, calls_per_minute: int) -> bool:
        """Count a call for the route, unless the last minute already holds that many."""
        calls, now = self._calls[route], time.monotonic()
        while calls and calls[0] < now - 60:
            calls.popleft()
        if len(calls) >= calls_per_minute:
            return False
        calls.append(now)
        return True

    async def _call(self, model: Model, prompt: Prompt, timeout_s: float) -> Reply:
        try:
            async with asyncio.timeout(timeout_s):
                return await model.complete(self._clients[model], prompt)
        except TimeoutError:
            raise _LlmFailure("timeout", model, f"did not answer in {timeout_s:.1f} s") from None
        except Exception as error:  # the SDKs pass on a malformed body as it is
            raise _explained(error, model) from None


def _explained(error: Exception, model: Model) -> _LlmFailure:
    kind = type(error).__name__
    if isinstance(error, NoCredentials):
        return _LlmFailure("no_key", model, str(error))
    if isinstance(error, ImportError):
        return _LlmFailure(
            "not_installed", model, f"needs its SDK; run pip install {model.install}"
        )
    if status := getattr(error, "status_code", None):
        fix = f"; {_FIXES[status]}" if status in _FIXES else ""
        return _LlmFailure(f"http_{status}", model, f"answered with HTTP {status}{fix}")
    if kind in ("APIConnectionError", "APITimeoutError"):
        return _LlmFailure("unreachable", model, "could not be reached")
    return _LlmFailure("error", model, f"could not be asked, or its reply not read ({kind})")


def _read(reply: Reply, model: Model) -> _ModelJson:
    if reply.fault:
        raise _LlmFailure(reply.fault, model, _FAULTS[reply.fault])
    # Where a server does not enforce the schema, a model tends to fence its JSON as Markdown.
    try:
        text = re.sub(r"(?i)^```json", "", reply.text.strip()).strip("`")
        return msgspec.json.decode(text, type=_ModelJson)
    except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError, AttributeError):
        raise _LlmFailure("not_json", model, _FAULTS["not_json"]) from None


def _completed(
    verdict: Verdict,
    answer: _ModelJson,
    model: Model,
    prompt: Prompt,
    picks: Mapping[str | None, str | None],
) -> LlmAnswer:
    """Add the answer's pick to the verdict, or else its requests."""
    reasoning = clip(answer.reasoning or "", WORDS_CHARS)
    if prompt.asks_for_requests and answer.requests is not None:
        # A repeated request would be carried out twice. Those past the limit share the last child.
        requests = list(dict.fromkeys(filter(None, map(str.strip, answer.requests))))
        if len(requests) > CHILDREN:
            requests[CHILDREN - 1 :] = ["\n".join(requests[CHILDREN - 1 :])]
        if sum(map(len, requests)) > _REQUESTS_CHARS:
            raise _LlmFailure("cut_off", model, "rewrote the requests at too great a length")
        verdict = replace(verdict, requests=len(requests) or 1)
        if len(requests) > 1:
            return LlmAnswer(verdict, reasoning, requests)
    # Models do not always keep the letter case of a URI.
    selected = answer.selected_uri
    alike = [uri for uri in picks if uri and selected and uri.casefold() == selected.casefold()]
    if selected not in picks and len(alike) != 1:
        raise _LlmFailure("outside_tie", model, "picked an agent that it was not offered")
    return LlmAnswer(
        replace(verdict, pick=picks[selected if selected in picks else alike[0]]), reasoning
    )


def _added(spent: Tokens | None, more: Tokens | None) -> Tokens | None:
    if spent and more:
        return Tokens(spent.input + more.input, spent.output + more.output)
    return spent or more


def _failed(
    needs: NeedsVerdict,
    failures: list[_LlmFailure],
    model: str | None = None,
    tokens: Tokens | None = None,
) -> LlmAnswer:
    verdict = Verdict(needs.among, failure=failures[-1].code, model=model, tokens=tokens)
    return LlmAnswer(verdict, " ".join(map(str, failures)))
