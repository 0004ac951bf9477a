"""The public Decision, and its reasoning in words, from the logged event."""

from routebook.routing.registry import Registry
from routebook.schemas.choices import Choice, Note, Observations, Scores
from routebook.schemas.clock import to_datetime
from routebook.schemas.events import Decided
from routebook.schemas.messages import Decision, HoldReason, Score
from routebook.schemas.rules import ONE
from routebook.schemas.subjects import own_id

REASONS = {
    "missing_skill": "lacking a required skill",
    "trust_domain": "in another trust domain",
    "declined": "having declined it",
    "not_pinned": "not the pinned agent",
    "route_removed": "on a route that was removed",
    "no_card": "with a card not read yet",
    "not_relevant": "not relevant to the text",
    "input_mode": "not taking the type of its files",
    "down": "down",
    "paused": "paused",
    "conversation": "outside the conversation",
    "strategy": "left out by the strategy",
    "tiebreak": "passed over by the tiebreaker",
    "unsure": "below the route's min_confidence",
    "review": "passed over by the reviewer",
}


def note_of(observed: Observations) -> Note | None:
    """Return the reference to the LLM's reasoning, or else the strategy's."""
    notes = (
        answer.note for answer in (observed.verdict, observed.advice) if answer and answer.note
    )
    return next(notes, None)


def decision_of(event: Decided, position: int, registry: Registry, words: str = "") -> Decision:
    """Build the public Decision of a logged event.

    `words` is the LLM's or the strategy's own reasoning, which the log does not hold.
    """
    choice, observed = event.choice, event.observed
    spent = [
        answer.tokens for answer in (observed.advice, observed.verdict) if answer and answer.tokens
    ]
    tokens = None
    if spent:
        tokens = {"input": sum(t.input for t in spent), "output": sum(t.output for t in spent)}
    uri_of = registry.uri_of
    return Decision(
        task_id=event.task,
        parent=own_id(event.parent),
        attempt=event.attempt,
        route=event.route,
        time=to_datetime(event.at),
        position=position,
        selected_uri=choice.agent and uri_of(choice.agent),
        selected_agent=choice.agent,
        method=choice.method,
        reasoning=_with_words(choice, words) if words else reasoning_of(choice),
        confidence=choice.confidence / ONE,
        unsure=choice.unsure,
        also=list(choice.also),
        held=choice.held,
        reviewer=observed.review.by if observed.review else None,
        scores=[score_of(scores) for scores in choice.scores],
        rejected=[{"uri": uri_of(name), "reason": reason} for name, reason in choice.rejected],
        rejected_counts=dict(choice.rejected_counts),
        tiebreaker_tokens=tokens,
        matcher=observed.match.matcher if observed.match else None,
        revision=event.revision,
    )


def score_of(scores: Scores) -> Score:
    return Score(
        scores.agent,
        scores.composite / ONE,
        scores.capability_fit / ONE,
        scores.cost_fit / ONE,
        scores.latency_fit / ONE,
        scores.trust_compatibility / ONE,
        scores.historical_performance / ONE,
    )


def _with_words(choice: Choice, words: str) -> str:
    was_followed = choice.method in ("llm_tiebreaker", "strategy")
    if was_followed:
        return _hold_of(choice) + words + _other_requests(choice)
    return f"{reasoning_of(choice)} {words}"


def reasoning_of(choice: Choice) -> str:
    return _hold_of(choice) + _reasoning_by_method(choice) + _other_requests(choice)


def _other_requests(choice: Choice) -> str:
    if choice.children or not choice.also:
        return ""
    others = ", ".join(choice.also)
    return f" The text has several requests, and {'also ' * bool(choice.agent)}asks for {others}."


def hold_in_words(reason: HoldReason, proposed: str | None) -> str:
    """Return a clause that says why a task is held."""
    if reason == "approval":
        return f"{proposed} takes tasks only with approval"
    return "the router is unsure" if reason == "unsure" else "the route's strategy failed"


def _hold_of(choice: Choice) -> str:
    if not choice.held:
        return ""
    return f"Held for a reviewer, because {hold_in_words(choice.held, choice.agent)}. "


def _reasoning_by_method(choice: Choice) -> str:
    agent = choice.agent
    match choice.method:
        case "review":
            return f"A reviewer sent the task to {agent}." if agent else "A reviewer denied it."
        case "split":
            likely = f" The likely agents are {', '.join(choice.also)}." if choice.also else ""
            return f"The text has {choice.children} requests, and each becomes a task.{likely}"
        case "pinned":
            return f"The task is pinned to {agent}."
        case "conversation":
            return f"The conversation stays with {agent}: no other agent fits clearly better."
        case "explore":
            return f"{agent} fits as well as the leader, and gets a turn to prove itself."
        case "llm_tiebreaker":
            picked = f"{agent} or an equal agent" if choice.shared_by else agent
            return f"The scores did not settle it, and the LLM picked {picked}."
        case "strategy":
            return f"The route's strategy picked {agent}."
        case "fallback" if "unsure" in dict(choice.rejected_counts):
            return f"The router is unsure, so the route's fallback, {agent}, takes the task."
        case "fallback":
            return f"No agent fits, so the route's fallback, {agent}, takes it."
        case "tiebreaker_failed" if choice.cause == "rate_limited":
            return f"The LLM was not asked (max_calls_per_minute). {_reasoning_by_scores(choice)}"
        case "tiebreaker_failed":
            return f"The tiebreaker failed ({choice.cause}). {_reasoning_by_scores(choice)}"
        case "strategy_failed" if choice.ends_task:
            return f"The strategy failed ({choice.cause}). No agent may take the task."
        case "strategy_failed":
            return f"The strategy failed ({choice.cause}). {_reasoning_by_scores(choice)}"
        case _:
            return _reasoning_by_scores(choice)


def _counted(choice: Choice) -> str:
    return ", ".join(f"{count} {REASONS[why]}" for why, count in choice.rejected_counts)


def _reasoning_by_scores(choice: Choice) -> str:
    if choice.agent is None:
        if [why for why, _ in choice.rejected_counts] == ["not_pinned"]:
            return "No agent fits: the task is pinned to a name that no agent has."
        if "unsure" in dict(choice.rejected_counts):
            return f"No agent is a sure fit; the best guess is {choice.scores[0].agent}."
        return f"No agent fits: {_counted(choice) or 'none is configured'}."
    if len(choice.scores) == 1:
        if choice.method == "tiebreaker_failed":
            return f"{choice.agent} is the built-in choice."
        others = f" Left out: {_counted(choice)}." if choice.rejected_counts else ""
        return f"{choice.agent} is the only candidate.{others}"
    if choice.shared_by == "share":
        return f"{choice.agent} is one of several equal agents, and their shares pick it."
    if choice.shared_by == "load":
        return f"{choice.agent} is one of several equal agents, and no reliable one is less busy."
    first, second = choice.scores[:2]
    if first.agent != choice.agent:
        return f"{choice.agent} is the built-in choice."
    if first.composite == second.composite:
        return f"{first.agent} ties with {second.agent}, and a hash of the task's id picks it."
    return (
        f"{first.agent} scores highest: {first.composite / ONE:g} against "
        f"{second.composite / ONE:g} for {second.agent}."
    )
