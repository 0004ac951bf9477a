"""Takes a task through a strategy's three stages, and reads what each of them returns."""

import inspect
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from routebook.client.strategy import (
    AgentCandidate,
    Consultation,
    CoordinatorStrategy,
    TaskText,
    consultation,
)
from routebook.schemas.errors import Refused
from routebook.schemas.strategy import Answer, Question
from routebook.schemas.tasks import text_of

_BUILT_IN = CoordinatorStrategy()


async def answer(strategy: object, question: Question) -> Answer:
    """Run the stages. If one raises or returns an unusable value, raise `Refused` naming it."""
    current = _consultation(question)
    consultation.set(current)
    task = TaskText.of(text_of(question.task), question.task, question.route)
    context = {} if question.task.context is None else question.task.context

    async def run(stage: str, *arguments: object, empty: bool = False) -> Any:
        try:
            returned = getattr(strategy, stage, lambda *_: None)(task, *arguments, context)
            returned = await returned if inspect.isawaitable(returned) else returned
        except Exception as error:
            # `candidates[0]` or `max(candidates)` of none is a task that no agent fits, not a bug.
            if not (empty and isinstance(error, IndexError | ValueError)):
                # The exception's own words may hold a secret, and a Decision is widely read.
                message = f"{stage} raised {type(error).__name__}; see the strategy server's log"
                raise Refused(message) from error
            returned = None
        if returned is None:
            return await getattr(_BUILT_IN, stage)(task, *arguments, context)
        return returned

    limits = question.required_skills, question.preferred_skills, question.trust_domain
    found = _candidates("discover", await run("discover", *limits), current)
    found = [replace(agent, composite=None) for agent in found]
    scored = await run("score", found, question.weights, empty=not found)
    ranked = _ranked(_candidates("score", scored, current), current.ranked)
    top = [agent for agent in ranked if agent.available] or list(ranked)
    shown = _pairs(top)
    decision = await run(
        "decide", top, question.threshold, question.tiebreaker_model, empty=not top
    )
    reasoning = str(_field(decision, "reasoning") or "").encode(errors="replace").decode()
    pick = _pick(decision, current)
    if current.proposal and current.proposal[0] is decision:
        among = current.proposal[1]
        if pick == (among[0].uri if among else None):
            if _pairs(among) != shown:
                ranked = _ranked(_candidates("decide", among, current), shown)
            return Answer(_pairs(ranked), reasoning=reasoning)

    rejected = {_uri(entry, current) for entry in _field(decision, "rejected") or ()} - {pick}
    return Answer(
        _pairs([agent for agent in ranked if agent.uri not in rejected]),
        decided=True,
        selected_uri=pick,
        confidence=_number(_field(decision, "confidence") or 0, "the confidence"),
        reasoning=reasoning,
        tiebreaker_tokens=_tokens(_field(decision, "tiebreaker_tokens")),
    )


def _consultation(question: Question) -> Consultation:
    offered = {
        c.uri: AgentCandidate(
            c.uri,
            c.agent_card,
            c.skills,
            c.reasoning_modes,
            c.cost_class,
            c.latency_class,
            c.trust_domain,
            name=c.name,
            available=c.available,
            scores=c.scores,
        )
        for c in question.candidates
    }
    relevant = [c.uri for c in question.candidates if c.relevant]
    return Consultation(offered, relevant, {c.uri: c.confidence for c in question.candidates})


def _field(entry: object, *names: str) -> Any:
    """Return the first of the named fields that a dict or an object has."""
    values = (
        entry.get(n) if isinstance(entry, Mapping) else getattr(entry, n, None) for n in names
    )
    return next((value for value in values if value is not None), None)


def _uri(entry: object, current: Consultation) -> str | None:
    """Return the URI of a candidate, which may also be given by its URI or name."""
    uri = entry if isinstance(entry, str) else _field(entry, "uri", "agent_uri", "agent")
    if not isinstance(uri, str):
        return None
    named = (agent.uri for agent in current.offered.values() if agent.name == uri)
    return str(uri if uri in current.offered else next(named, uri))


def _candidates(stage: str, returned: object, current: Consultation) -> list[AgentCandidate]:
    if isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[0], list):
        returned = returned[0]  # (candidates, rejected) or (rankings, spread)
    if isinstance(returned, Mapping):
        returned = returned.items()
    if isinstance(returned, str) or not isinstance(returned, Iterable):
        raise Refused(f"{stage} returned {type(returned).__name__}; return a list of candidates")
    candidates: dict[str, AgentCandidate] = {}
    for entry in returned:
        if isinstance(entry, tuple) and len(entry) == 2:
            entry, composite = entry[::-1] if isinstance(entry[0], int | float) else entry
        else:
            composite = _field(entry, "composite", "score")
        if (uri := _uri(entry, current)) is None:
            kind = type(entry).__name__
            raise Refused(f"{stage} returned a list of {kind}; return a list of candidates")
        known = current.offered.get(uri) or AgentCandidate(uri)
        if isinstance(entry, AgentCandidate) and (entry.scores or not known.scores):
            known = entry
        composite = None if composite is None else _number(composite, f"a composite from {stage}")
        candidates.setdefault(uri, replace(known, composite=composite))
    return list(candidates.values())


def _number(value: Any, what: str) -> float:
    if not (hasattr(value, "__float__") and math.isfinite(value)):
        raise Refused(f"{what} is not a finite number")
    return float(value)


def _ranked(
    candidates: list[AgentCandidate], before: list[tuple[str, float]]
) -> list[AgentCandidate]:
    """Return the candidates best first, with composites from 0 to 1.

    Composites that the strategy set give the order. If it set none, its order gives the composites.
    """
    given = [(agent.uri, agent.composite) for agent in candidates]
    untouched = set(given)
    kept = [entry for entry in before if entry in untouched]
    reordered = len(kept) == len(given) and kept != given
    if reordered or all(composite is None for _, composite in given):
        return _by_place(candidates)
    values = [agent.composite or 0.0 for agent in candidates]
    low, high = min(0.0, *values), max(1.0, *values)
    for agent, value in zip(candidates, values, strict=True):
        agent.composite = (value - low) / (high - low)
    return sorted(candidates, key=lambda agent: -(agent.composite or 0))


def _by_place(candidates: list[AgentCandidate]) -> list[AgentCandidate]:
    """Set the composites to 1, 1/2, 1/3 and so on, so that the first always has a clear lead."""
    return [replace(agent, composite=1 / place) for place, agent in enumerate(candidates, 1)]


def _pick(decision: object, current: Consultation) -> str | None:
    """Return the URI picked by a Decision, by an object shaped like one, or by a bare candidate."""
    if isinstance(decision, Mapping) or hasattr(decision, "selected_uri"):
        decision = _field(decision, "selected_uri", "selected_agent", "uri", "agent_uri", "agent")
    if (uri := _uri(decision, current)) is None and decision is not None:
        raise Refused(f"decide picked a {type(decision).__name__}; return a Decision with a URI")
    return uri


def _tokens(spent: object) -> dict[str, int] | None:
    counts = ((name, _field(spent, name) or 0) for name in ("input", "output"))
    return {name: int(_number(n, "a count of tokens")) for name, n in counts} if spent else None


def _pairs(ranked: list[AgentCandidate]) -> list[tuple[str, float]]:
    return [(agent.uri, agent.composite or 0.0) for agent in ranked]
