"""Describes one decision for `explain`: what the task asked for, and how each agent fared."""

from msgspec import Struct

from routebook.replay.closest_example import ClosestExample
from routebook.replay.divergence import Difference
from routebook.replay.reason import reason_for
from routebook.replay.runner_up import RunnerUp, shown_name
from routebook.replay.wording import count, fraction, listing, moment, utc
from routebook.routing.decisions import REASONS
from routebook.routing.discover import lowest_relevant, share_fits
from routebook.routing.state import State
from routebook.schemas import events, messages
from routebook.schemas.choices import Observations, Request
from routebook.schemas.rules import ONE, Route, Weights

# What each column of the scores means, as a noun phrase.
LEGEND = {
    "text fit": "how alike the request and the agent's skills and examples are",
    "composite": "the weighted mean of the next five; the highest wins",
    "capability": "the text fit, and the skills that the task asked for",
    "cost": "higher for a lower cost_class",
    "latency": "higher for a lower latency_class",
    "trust": "how well the agent's trust domain suits the task",
    "history": "the agent's recent success rate",
}


class Rejection(Struct, frozen=True):
    agent: str
    reason: str
    why: str
    text_fit: float | None  # None where the matcher did not rank it


class ExplainedAttempt(Struct, kw_only=True):
    decision: messages.Decision
    differences: list[Difference]  # from its recomputation; none if it follows from the rules
    reason: list[str] = []  # in plain words: what matched, who was asked, how sure the router was
    example: ClosestExample | None = None  # this is content
    asked: list[str] = []  # the requirements and preferences of the task and its route
    weights: dict[str, float] = {}
    text_fits: dict[str, float] = {}  # of the agents that are listed
    relevant_from: float | None = None  # the lowest text fit that counted
    rejections: list[Rejection] = []
    unlisted_rejections: int = 0
    consulted: list[str] = []  # what a strategy or an LLM was asked, and answered
    words: str | None = None  # the LLM's or the strategy's reasoning, unless it is erased
    runner_up: RunnerUp | None = None


def describe(attempt: ExplainedAttempt, state: State, event: events.Decided) -> None:
    choice, registry = event.choice, state.registry
    fits: dict[str, float] = {}
    if match := event.observed.match:
        listed = frozenset([m.agent for m in choice.scores] + [n for n, _ in choice.rejected])
        fits = {name: fraction(fit) for name, fit in share_fits(registry, match, listed).items()}
    attempt.text_fits, attempt.reason = fits, reason_for(registry, event)
    if any(why == "not_relevant" for _, why in choice.rejected):
        best = round(max(fits.values(), default=0) * ONE)
        rules, tiebreaker = registry.settings.rules, registry.routes[event.route].tiebreaker
        lowest = lowest_relevant(best, rules)
        if tiebreaker and choice.method == "llm_tiebreaker":  # near misses counted too
            lowest = min(lowest, max(rules.floor, best - tiebreaker.threshold))
        attempt.relevant_from = fraction(lowest)
    attempt.rejections = [
        Rejection(n, why, REASONS[why], fits.get(n)) for n, why in choice.rejected
    ]
    attempt.unlisted_rejections = sum(n for _, n in choice.rejected_counts) - len(choice.rejected)
    attempt.consulted = _consulted(event.observed)
    route = registry.routes[event.route]
    attempt.asked = _asked(route, state.tasks[event.task].request)
    attempt.weights = {f: fraction(getattr(route.weights, f)) for f in Weights.__struct_fields__}


def _asked(route: Route, request: Request) -> list[str]:
    requirements = {
        "required skills": route.required_skills + request.required_skills,
        "preferred skills": route.preferred_skills + request.preferred_skills,
        "trust domain": (route.trust_domain, request.trust_domain),
        "reasoning modes": request.modes,
        "agent": (request.pin,),
        "deadline": (None if request.deadline is None else utc(moment(request.deadline)),),
    }
    return [
        f"{label}: {', '.join(shown)}"
        for label, names in requirements.items()
        if (shown := [shown_name(name) for name in dict.fromkeys(names) if name])
    ]


def _consulted(observed: Observations) -> list[str]:
    sentences = []
    if advice := observed.advice:
        if advice.failure:
            answer = f"failed ({advice.failure})"
        elif advice.decided:
            answer = f"picked {advice.pick or 'no agent'}"
        else:
            answer = f"ranked {count(len(advice.ranking), 'agent')}"
        sentences.append(f"The route's strategy {answer}.")
    if verdict := observed.verdict:
        answer = f"picked {verdict.pick or 'none'}"
        if verdict.requests > 1:
            answer = f"found {verdict.requests} requests"
        elif verdict.failure:
            answer = f"failed ({verdict.failure})"
        model = f" ({verdict.model})" if verdict.model else ""
        spent = verdict.tokens and f", for {verdict.tokens.input} + {verdict.tokens.output} tokens"
        sentences.append(
            f"The tiebreaker{model} was shown {listing(verdict.among)}, and {answer}{spent or ''}."
        )
    return sentences
