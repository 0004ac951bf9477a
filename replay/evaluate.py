"""Routes labelled tasks with no server, through the same `decide` as the coordinator."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from routebook.matching.matcher import Matcher
from routebook.matching.topics import namesake_skills
from routebook.routing.decide import NeedsMatch, NeedsVerdict, decide
from routebook.routing.registry import Registry
from routebook.routing.requests import request_of
from routebook.routing.state import State
from routebook.schemas.choices import Choice, Observations, Verdict
from routebook.schemas.events import RouteSet
from routebook.schemas.messages import Task
from routebook.schemas.rules import ONE, Tiebreaker

PAIRS_LISTED = 10
OVERLAP_FIT = 7_500


class Case(Struct, frozen=True):
    text: str
    agent: str | None  # None: no agent fits


class Confusion(Struct, frozen=True):
    expected: str | None
    selected: str | None
    count: int
    example: str


class CardOverlap(Struct, frozen=True):
    agents: tuple[str, str]
    fit: float  # of the second agent, for these words from the first one's card
    text: str


class Evaluation(Struct, frozen=True):
    """A share is None where there are no rows to take it over."""

    matcher: str
    rows: int
    out_of_scope_rows: int
    accuracy: float | None  # over rows with an agent; a refusal is wrong
    refusal_rate: float | None  # over the same rows
    out_of_scope_recall: float | None
    tie_rate: float | None
    us_per_task: float  # CPU time to match and decide
    confusions: list[Confusion]
    overlaps: list[CardOverlap]


def evaluate(
    registry: Registry,
    route: str,
    matcher: Matcher,
    cases: Sequence[Case],
    advance: Callable[[int], None] = lambda steps: None,
) -> Evaluation:
    """No LLM and no strategy is asked, and no agent has a history."""
    state = State(registry=_with_built_in_stages(registry, route))
    wrong: dict[tuple[str | None, str | None], list[str]] = {}
    counts: Counter[str] = Counter()
    cpu_s = 0.0
    for number, case in enumerate(cases):
        started = time.thread_time()
        choice, tied = _route(state, route, matcher, f"case-{number}", case.text)
        cpu_s += time.thread_time() - started
        # A fallback takes what no agent fits: it is the right agent only where the row names it.
        refused = choice.method == "fallback" and choice.agent != case.agent
        selected = None if refused else choice.agent
        if selected != case.agent:
            wrong.setdefault((case.agent, selected), []).append(case.text)
        scope = "out" if case.agent is None else "in"
        counts[scope] += 1
        counts[f"{scope}, right"] += selected == case.agent
        counts[f"{scope}, refused"] += selected is None
        counts["tied"] += tied
        advance(1)
    commonest = sorted(wrong.items(), key=lambda pair: -len(pair[1]))[:PAIRS_LISTED]
    return Evaluation(
        matcher=matcher.name,
        rows=len(cases),
        out_of_scope_rows=counts["out"],
        accuracy=_share(counts["in, right"], counts["in"]),
        refusal_rate=_share(counts["in, refused"], counts["in"]),
        out_of_scope_recall=_share(counts["out, right"], counts["out"]),
        tie_rate=_share(counts["tied"], len(cases)),
        us_per_task=round(1e6 * cpu_s / max(1, len(cases)), 1),
        confusions=[Confusion(*pair, len(texts), texts[0]) for pair, texts in commonest],
        overlaps=_overlaps(registry, matcher),
    )


def _with_built_in_stages(registry: Registry, name: str) -> Registry:
    """The route gets a tiebreaker if it has none, so that `decide` shows its near ties."""
    route = registry.routes[name]
    tiebreaker = route.tiebreaker or Tiebreaker()
    route = replace(route, tiebreaker=tiebreaker, strategy=None, on_no_match="unroutable")
    return registry.revised([RouteSet(0, route)], registry.settings)


def _route(
    state: State, route: str, matcher: Matcher, task_id: str, text: str
) -> tuple[Choice, bool]:
    """The choice, and whether it was a near tie."""
    request = request_of(Task(text=text), route, state.registry)
    observed = Observations()
    outcome = decide(state, task_id, request, observed)
    if isinstance(outcome, NeedsMatch):
        observed = Observations(matcher.match_many([text], [outcome.allowed])[0])
        outcome = decide(state, task_id, request, observed)
    if isinstance(outcome, NeedsVerdict):
        observed = replace(observed, verdict=Verdict(outcome.among, failure="not_asked"))
        outcome = decide(state, task_id, request, observed)
    assert isinstance(outcome, Choice)
    return outcome, observed.verdict is not None


def _overlaps(registry: Registry, matcher: Matcher) -> list[CardOverlap]:
    found = [
        CardOverlap((each.agent, each.rival.agent), each.rival.value / ONE, each.text)
        for each in matcher.overlaps()
        if each.rival.value >= OVERLAP_FIT
    ]
    namesakes = namesake_skills(registry.agents.values())
    for skill, names in sorted(registry.offering.items()):
        cards = sorted({min(registry.copies[name]) for name in names})
        if len(cards) > 1 and skill not in namesakes:
            found.append(CardOverlap((cards[0], cards[1]), 1.0, f"both offer the skill {skill}"))
    worst: dict[frozenset[str], CardOverlap] = {}
    for overlap in sorted(found, key=lambda overlap: -overlap.fit):
        worst.setdefault(frozenset(overlap.agents), overlap)
    return list(worst.values())[:PAIRS_LISTED]


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
