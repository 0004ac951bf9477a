"""Measures routing on labelled tasks, with no server."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from routebook.client.labelled import LabelledCase
from routebook.client.local_routing import LocalRouting
from routebook.matching.matcher import Matcher
from routebook.matching.topics import namesake_skills
from routebook.routing.decide import NeedsVerdict
from routebook.routing.decisions import decision_of
from routebook.routing.preview import NOT_ASKED
from routebook.routing.registry import Registry
from routebook.schemas.choices import Verdict
from routebook.schemas.messages import Decision, Task
from routebook.schemas.rules import ONE, Tiebreaker

PAIRS_LISTED = 10
OVERLAP_FIT = 7_500
THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
CALIBRATION_BINS = 10

StandIn = Callable[[NeedsVerdict, LabelledCase], Verdict]  # answers in the place of an LLM


class RoutedCase(Struct, frozen=True):
    """What became of one case: a line of `eval --rows`."""

    text: str
    expected: tuple[str, ...]
    selected_agent: str | None
    method: str
    confidence: float
    unsure: bool
    also: list[str]
    right: bool
    asked: bool  # an LLM was needed
    near_tie: bool

    @property
    def chosen(self) -> str | None:
        """The selected agent. A fallback counts as a refusal, unless the case expects it."""
        is_refusal = self.method == "fallback" and self.selected_agent not in self.expected
        return None if is_refusal else self.selected_agent

    @property
    def is_routed(self) -> bool:
        return self.chosen is not None or self.method == "split"


class Confusion(Struct, frozen=True):
    expected: str | None
    selected: str | None
    count: int
    example: str


class CardOverlap(Struct, frozen=True):
    agents: tuple[str, str]
    fit: float  # of the second agent, for these words from the first one's card
    text: str


class Threshold(Struct, frozen=True):
    """What one value of `min_confidence` would do. Shares are of all rows."""

    min_confidence: float
    unsure: float
    accuracy_of_sure: float | None
    wrong_and_sure: float  # the mistakes that nobody would be asked about


class Evaluation(Struct, frozen=True):
    """The figures of one evaluation. A share is None if no row counts towards it."""

    matcher: str
    rows: int
    out_of_scope_rows: int
    accuracy: float | None  # over rows with an agent; a refusal is wrong
    refusal_rate: float | None  # over the same rows
    out_of_scope_recall: float | None
    tie_rate: float | None
    unsure_rate: float | None
    calibration_error: float | None  # over rows that were given an agent
    all_agents_found: float | None  # over rows with several: each is selected or in `also`
    conversations_right: float | None  # in every turn
    thresholds: list[Threshold]
    us_per_task: float  # CPU time to match and decide
    confusions: list[Confusion]
    overlaps: list[CardOverlap]


def showing_near_ties(registry: Registry, name: str) -> Registry:
    """Give the route a tiebreaker if it has none, so that near ties can be counted."""
    route = registry.routes[name]
    if not route.tiebreaker:
        on_unsure = route.on_unsure or "best"
        route = replace(route, tiebreaker=Tiebreaker(), on_unsure=on_unsure, learn=False)
    return replace(registry, routes=registry.routes | {name: route})


def route_cases(
    routing: LocalRouting,
    route: str,
    cases: Iterable[LabelledCase],
    stand_in: StandIn | None = None,
) -> Iterator[RoutedCase]:
    """Route each case in turn. A turn follows where its conversation went, rightly or not."""
    for number, case in enumerate(cases):
        yield _route_case(routing, route, f"case-{number}", case, stand_in)


def _route_case(
    routing: LocalRouting, route: str, task_id: str, case: LabelledCase, stand_in: StandIn | None
) -> RoutedCase:
    questions: list[NeedsVerdict] = []

    def ask(question: NeedsVerdict) -> Verdict:
        questions.append(question)
        return stand_in(question, case) if stand_in else Verdict(question.among, failure=NOT_ASKED)

    task = Task(text=case.text, conversation=case.conversation)
    decision = decision_of(routing.decide(task, task_id, route, ask), 0, routing.registry)
    if case.conversation:
        routing.replied(case.conversation, case.reply, case.asks)
    agent, method = decision.selected_agent, decision.method
    return RoutedCase(
        text=case.text,
        expected=case.agents,
        selected_agent=agent,
        method=method,
        confidence=decision.confidence,
        unsure=decision.unsure,
        also=decision.also,
        right=_is_right(decision, case),
        asked=bool(questions),
        near_tie=any(not question.may_refuse for question in questions),
    )


def _is_right(decision: Decision, case: LabelledCase) -> bool:
    if decision.method == "split":
        return set(decision.also) == set(case.agents)
    if case.agents:
        return decision.selected_agent in case.agents
    return decision.selected_agent is None or decision.method == "fallback"


def evaluate(
    routing: LocalRouting,
    route: str,
    cases: Sequence[LabelledCase],
    advance: Callable[[int], None] = lambda steps: None,
    stand_in: StandIn | None = None,
) -> tuple[Evaluation, list[RoutedCase]]:
    routing.matcher.prepare_for(case.text for case in cases)
    rows, started = [], time.thread_time()
    for row in route_cases(routing, route, cases, stand_in):
        rows.append(row)
        advance(1)
    cpu_s, matcher = time.thread_time() - started, routing.matcher.matcher
    in_scope = [row for row in rows if row.expected]
    conversations = defaultdict(list)
    for case, row in zip(cases, rows, strict=True):
        if case.conversation:
            conversations[case.conversation].append(row.right)
    report = Evaluation(
        matcher=matcher.name,
        rows=len(rows),
        out_of_scope_rows=len(rows) - len(in_scope),
        accuracy=_share(row.right for row in in_scope),
        refusal_rate=_share(not row.is_routed for row in in_scope),
        out_of_scope_recall=_share(row.right for row in rows if not row.expected),
        tie_rate=_share(row.near_tie for row in rows),
        unsure_rate=_share(row.unsure for row in rows),
        calibration_error=calibration_error([row for row in rows if row.is_routed]),
        all_agents_found=_share(
            set(row.expected) <= {row.chosen, *row.also} for row in rows if len(row.expected) > 1
        ),
        conversations_right=_share(map(all, conversations.values())),
        thresholds=[_threshold(rows, least) for least in THRESHOLDS],
        us_per_task=round(1e6 * cpu_s / len(rows), 1),
        confusions=_confusions(rows),
        overlaps=_overlaps(routing.registry, matcher),
    )
    return report, rows


def calibration_error(rows: Sequence[RoutedCase]) -> float | None:
    """Return the mean gap between confidence and accuracy, over bins weighted by their size."""
    gaps = defaultdict[int, float](float)
    for row in rows:
        place = min(int(row.confidence * CALIBRATION_BINS), CALIBRATION_BINS - 1)
        gaps[place] += row.confidence - row.right
    return sum(map(abs, gaps.values())) / len(rows) if rows else None


def _threshold(rows: Sequence[RoutedCase], least: float) -> Threshold:
    sure = [row.right for row in rows if row.is_routed and row.confidence >= least]
    return Threshold(least, 1 - len(sure) / len(rows), _share(sure), sure.count(False) / len(rows))


def _confusions(rows: Iterable[RoutedCase]) -> list[Confusion]:
    wrong = defaultdict(list)
    for row in rows:
        if not row.right:
            wrong[", ".join(row.expected) or None, row.chosen].append(row.text)
    commonest = sorted(wrong.items(), key=lambda pair: -len(pair[1]))[:PAIRS_LISTED]
    return [Confusion(*pair, len(texts), texts[0]) for pair, texts in commonest]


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


def _share(outcomes: Iterable[bool]) -> float | None:
    listed = list(outcomes)
    return sum(listed) / len(listed) if listed else None
