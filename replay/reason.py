"""Says why a task went where it did, for a reader who does not know how routing works.

The sentences come from the log alone, so they hold no user text.
"""

import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from routebook.replay.wording import chance, fraction, listing
from routebook.routing.decisions import hold_in_words, reasoning_of
from routebook.routing.discover import share_fits
from routebook.routing.registry import Registry
from routebook.schemas.choices import Choice, Fit, Match, Observations
from routebook.schemas.events import Decided
from routebook.schemas.rules import ONE, Route

_BY_THE_SCORES = ("structured", "tiebreaker_failed")
_BY_THE_ROUTER = (*_BY_THE_SCORES, "strategy_failed", "explore")
_ADVANTAGES = {
    "cost_fit": "costs less",
    "latency_fit": "is faster",
    "trust_compatibility": "suits the trust domain better",
    "historical_performance": "has failed less often lately",
}
_UNAVAILABLE = {"down": "was down", "paused": "was paused", "declined": "had declined it"}


def reason_for(registry: Registry, event: Decided) -> list[str]:
    """Return what matched, who was asked, and how sure the router was."""
    choice, observed = event.choice, event.observed
    if review := observed.review:
        who = f"The reviewer {review.by}" if review.by else "A reviewer"
        return [f"{who} sent it to {choice.agent}." if choice.agent else f"{who} denied it."]
    if choice.method == "split":
        return [*_what_settled_it(choice, observed), "Each of those has a reason of its own."]
    sentences = [
        *(_what_matched(registry, observed.match, choice) if observed.match else ()),
        *_what_settled_it(choice, observed),
        *_how_sure(choice, observed, registry.routes.get(event.route) or Route(event.route)),
    ]
    if choice.also:
        sentences.append(f"Part of the request seems to be for {listing(choice.also)}.")
    if choice.held:
        why = hold_in_words(choice.held, choice.agent)
        sentences.append(f"It was held for a reviewer, because {why}.")
    return sentences


def remedy_for(task_id: str, status: str, *, is_held: bool) -> str | None:
    """Return what to do on the command line if the choice is wrong."""
    name = shlex.quote(task_id)
    if is_held:
        return (
            f"`routebook approve {name}` lets it go, with `--agent NAME` to another agent. "
            f"`routebook deny {name}` ends it."
        )
    if status in ("invalid", "erased", "adopted"):
        return None
    when = "If this is wrong, then once it has ended," if status == "open" else "If this is wrong,"
    return (
        f"{when} `routebook feedback {name} --agent NAME --teach` sends similar requests to the "
        "right agent. Add `--rerun` to run this one there too."
    )


def _what_matched(registry: Registry, match: Match, choice: Choice) -> Iterator[str]:
    if not match.fits:
        yield "The request was not like any agent's skills or examples."
        return
    best, *others = match.fits
    agent = choice.agent or ""
    own = next((fit for fit in match.fits if agent in _sharers(registry, fit)), None)
    closest = _subject(registry, best, agent if own is best else best.agent)
    if best.value < (floor := registry.settings.rules.floor):
        yield (
            f"Nothing matched the request well enough. The closest was {closest} "
            f"({fraction(best.value):.2f}, where {fraction(floor):.2f} is needed)."
        )
        return
    second = own if own and own is not best else next(iter(others), None)
    if second is None:
        yield f"The request matched {closest}, and nothing else came close."
        return
    rival = _subject(registry, second, agent if second is own else second.agent)
    first_fit, second_fit = (f"{fraction(fit.value):.2f}" for fit in (best, second))
    how = "about as well as" if first_fit == second_fit else "better than"
    yield f"The request matched {closest} {how} {rival} ({first_fit} against {second_fit})."


def _sharers(registry: Registry, fit: Fit) -> dict[str, int]:
    return share_fits(registry, Match("", (fit,)), frozenset(registry.agents))


def _subject(registry: Registry, fit: Fit, name: str) -> str:
    """Name what a fit is about: a skill of the agent, or else the agent as a whole."""
    skills = registry.agents[name].all_skills if name in registry.agents else ()
    for skill in skills:
        if skill.id.casefold() == fit.skill or len(skills) == 1:
            return f'the skill "{skill.name or skill.id}" of {name}'
    return f"the description and examples of {name}"


def _what_settled_it(choice: Choice, observed: Observations) -> Iterator[str]:
    agent, verdict = choice.agent, observed.verdict
    for name, why in choice.rejected[:3]:
        if why in _UNAVAILABLE:
            yield f"{name} {_UNAVAILABLE[why]}."
    if verdict:
        asked = f"An LLM was asked to choose among {listing(verdict.among)}"
        if verdict.failure == "rate_limited":
            yield "The LLM was not asked, because its limit of calls was reached."
        elif verdict.requests > 1:
            yield f"An LLM was asked, and found {verdict.requests} requests in it."
        elif verdict.failure:
            yield f"{asked}, but gave no answer that could be used ({verdict.failure})."
        else:
            yield f"{asked}, and picked {verdict.pick or 'none of them'}."
    if choice.method == "llm_tiebreaker":
        return
    if choice.method == "pinned":
        yield f"The sender named {agent}, so no other agent was considered."
    elif choice.method == "conversation":
        yield f"It continues a conversation with {agent}, and no other agent fitted clearly better."
    elif agent is None or choice.shared_by or choice.method not in _BY_THE_SCORES:
        yield _outcome(choice)
    elif len(choice.scores) > 1 and (advantages := _advantages(choice)):
        runner_up = choice.scores[1].agent
        yield f"{agent} was preferred to {runner_up}, because it {listing(advantages)}."
    elif not observed.match:
        yield _outcome(choice)


def _outcome(choice: Choice) -> str:
    if choice.agent is None and [why for why, _ in choice.rejected_counts] == ["not_relevant"]:
        return "So no agent was chosen."
    return reasoning_of(replace(choice, held=None, also=()))


def _advantages(choice: Choice) -> list[str]:
    """Return what, besides the text, put the first candidate above the second."""
    first, second = choice.scores[:2]
    if first.agent != choice.agent:
        return []
    return [words for f, words in _ADVANTAGES.items() if getattr(first, f) > getattr(second, f)]


def _how_sure(choice: Choice, observed: Observations, route: Route) -> Iterator[str]:
    if not (choice.agent and (match := observed.match) and match.probabilities):
        return  # the confidence is then not a probability
    if choice.method == "llm_tiebreaker":
        percent = chance(match.probabilities[0])
        yield f"On its own, the router gave {match.fits[0].agent} a chance of {percent}."
    if choice.method not in _BY_THE_ROUTER:
        return
    is_low = choice.confidence < route.min_confidence
    percent = chance(choice.confidence, below=route.min_confidence if is_low else ONE)
    estimate = f"gave {choice.agent} a chance of {percent} of being right"
    if is_low:
        least = f"{fraction(route.min_confidence):.0%}"
        yield f"The router was not sure: it {estimate}, and counts {least} or more as sure."
    elif choice.unsure:
        yield f"The router {estimate}."
    else:
        yield f"The router was sure: it {estimate}."
    if not (observed.verdict or observed.advice or choice.held):
        yield "No LLM or person was asked."
