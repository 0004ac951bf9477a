"""From evidence to ranked fits, on the scale that the routing rules assume, with probabilities."""

import math
from typing import NamedTuple

import numpy as np

from routebook.matching.calibration import Calibration, Case
from routebook.matching.encoders import Floats
from routebook.matching.equals import Equals
from routebook.matching.evidence import Evidence, Index
from routebook.matching.ranker import load_ranker
from routebook.matching.topics import MANY_ON_A_CARD, Numbers, Topics
from routebook.schemas.choices import Fit
from routebook.schemas.rules import ONE

SHORTLIST = 24  # cards that the ranker is asked about
MAX_FITS, MAX_UNSURE_FITS = 5, 20
SURE = 0.9  # with a lower probability an LLM may be asked, and needs the longer list

FLOOR_FIT = 0.30  # what the least acceptable level maps to
# That level: by words and by meaning, for a card with few examples and for one with many.
FLOORS = {"words": (0.08, 0.20), "meaning": (0.17, 0.30)}
MANY_EXAMPLES = 50
LIKELY = 0.5  # a card with this probability is held to the lower floor
REGRESSION_IN_LEVEL = 0.35
FIT_PER_LOG_ODDS = 0.08  # so that only a real toss-up falls within the margin of a tie
MAX_SETBACK = 0.25  # what losing to the best can cost: more than any margin of the rules
# With no word for its subject, or only one, a text may be routed but says too little to be sure of.
CEILINGS = (0.38, 0.48)
NEAR_COPY = 0.33  # the closeness that it needs with none, since a model likens "ok" to anything

MERGES = 3
# A correction is an exception to the cards: it must win its paraphrases, and only those.
CORRECTION_REACH, CORRECTION_LOG_ODDS = 0.5, 25


class Ranked(NamedTuple):
    fits: tuple[Fit, ...] = ()
    probabilities: tuple[int, ...] = ()
    card: int = 0  # the best
    closeness: Floats = np.zeros(0, np.float32)  # to each card
    rivalry: float = 0  # the second highest regression score, as a share of the highest

    @property
    def best(self) -> int:
        return self.fits[0].value if self.fits else 0

    @property
    def confidence(self) -> float:
        return self.probabilities[0] / ONE if self.fits else 0

    @property
    def is_relevant(self) -> bool:
        return self.best >= FLOOR_FIT * ONE

    def doubted(self, most: float) -> "Ranked":
        """Return the same fits, with probabilities scaled so that the best is at most `most`."""
        share = most / max(most, self.confidence)
        return self._replace(probabilities=tuple(int(share * p) for p in self.probabilities))


class Allowed(NamedTuple):
    names: dict[int, str]  # for each allowed card, the first allowed agent that shows it
    cards: Numbers


class Candidates(NamedTuple):
    cards: Numbers
    features: Floats  # a column for each card; row 0 is closeness, and the last the regression
    context: list[float]


def shortlist(
    topics: Topics, index: Index, evidence: Evidence, cards: Numbers, foreign: bool
) -> Candidates:
    """Return the closest of the cards, with all that the ranker is told about them."""
    sizes = math.log(len(cards)) / 4, math.log1p(evidence.subjects) / 2
    context = [1.0, float(foreign), *sizes, *topics.evenness]
    if len(cards) > SHORTLIST:
        rough = (evidence.features[0] + evidence.features[1])[cards]
        cards = cards[np.sort(rough.argpartition(-SHORTLIST)[-SHORTLIST:])]
    features = np.empty((len(evidence.features) + 4, len(cards)), np.float32)
    features[:-4] = evidence.features.take(cards, 1)
    features[-4:-2] = topics.sizes.take(cards, 1)
    features[-1] = index.regression(evidence, cards)
    features[-2] = features[-1] * topics.evenness[0]
    return Candidates(cards, features, context)


class Ranking:
    """Keeps two questions apart. The ranker: which card is best? Level: is it good enough?"""

    def __init__(self, topics: Topics, index: Index, *, foreign: bool) -> None:
        self._topics, self.index, self._foreign = topics, index, foreign
        kind = "meaning" if index.encoder else "words"
        self._ranker, self._floors = load_ranker(kind), FLOORS[kind]
        self._equals = Equals(topics, index)
        self.calibration: Calibration | None = None
        has_many = topics.is_example.sum() >= MANY_EXAMPLES
        self._has_many = (has_many & (topics.example_counts >= MANY_ON_A_CARD)).tolist()
        corrections = np.array([topic.is_correction for topic in topics.all])
        self._is_correction = corrections if corrections.any() else None

    def case(self, evidence: Evidence, agent: str | None) -> Case:
        """Return how a held-out example for the agent is ranked."""
        topics = self._topics
        candidates = shortlist(topics, self.index, evidence, topics.described, self._foreign)
        log_odds = self._ranker.log_odds(candidates.features, candidates.context)
        names = [topics.agents[card] for card in candidates.cards]
        kept = [at for at, own in enumerate(names) if own]
        right = next((place for place, at in enumerate(kept) if agent in names[at]), None)
        return Case(log_odds[kept], self._shortfalls(candidates)[kept], right)

    def rank(self, evidence: Evidence, allowed: Allowed) -> Ranked:
        candidates, scores = self._score(evidence, allowed.cards)
        groups: dict[int, tuple[int, str]] = {}
        if self._equals.are_possible:
            # Equals share one fit, so the best of them is ranked again without the others.
            cards = allowed.cards
            for _ in range(MERGES):
                ranked = candidates.cards[(-scores).argsort(kind="stable")].tolist()
                fewer = self._merge(evidence, ranked[:MAX_FITS], cards, groups)
                if len(fewer) == len(cards):
                    break
                candidates, scores = self._score(evidence, cards := fewer)

        odds = np.exp(scores, dtype=float).tolist()
        places = sorted(range(len(odds)), key=odds.__getitem__, reverse=True)
        total, listed = 1 + sum(odds), candidates.cards.tolist()
        closeness, regression = candidates.features[0].tolist(), candidates.features[-1].tolist()
        is_sure = odds[places[0]] >= SURE * total
        most = CEILINGS[evidence.subjects] if evidence.subjects < len(CEILINGS) else 1.0
        if listed[places[0]] not in allowed.names:  # it is most like the examples for no agent
            most = FLOOR_FIT - 0.01

        fits: list[Fit] = []
        probabilities: list[int] = []
        for at in places:
            if closeness[at] <= 0 or (card := listed[at]) not in allowed.names:
                continue
            fit = min(most, self._fit(card, closeness[at], regression[at], odds[at] / total))
            if not evidence.subjects and self.index.encoder and closeness[at] < NEAR_COPY:
                fit = min(fit, FLOOR_FIT * closeness[at] / NEAR_COPY)
            if not fits:
                best, best_odds = fit, odds[at]
            setback = min(FIT_PER_LOG_ODDS * math.log(best_odds / odds[at]), MAX_SETBACK)
            most = min(fit, best - setback)
            # The runner-up is kept even if it is not relevant: it helps to explain a decision.
            if is_sure and len(fits) > 1 and most < FLOOR_FIT:
                break
            card, skill = groups.get(card) or (card, self._equals.own_skill(evidence, card))
            fits.append(Fit(allowed.names[card], skill, max(1, round(ONE * most))))
            probabilities.append(int(ONE * odds[at] / total))
            if len(fits) == (MAX_FITS if is_sure else MAX_UNSURE_FITS):
                break
        second, first = sorted([0, 1e-9, *regression])[-2:]
        by_card = evidence.features[0]
        return Ranked(tuple(fits), tuple(probabilities), listed[places[0]], by_card, second / first)

    def _score(self, evidence: Evidence, cards: Numbers) -> tuple[Candidates, Floats]:
        candidates = shortlist(self._topics, self.index, evidence, cards, self._foreign)
        log_odds = self._ranker.log_odds(candidates.features, candidates.context)
        if self.calibration:
            log_odds = self.calibration.adjusted(log_odds, self._shortfalls(candidates))
        if self._is_correction is not None:
            near = self._topics.by_card(evidence.closeness * self._is_correction)[candidates.cards]
            log_odds += CORRECTION_LOG_ODDS * np.maximum(near - CORRECTION_REACH, 0)
        return candidates, log_odds

    def _shortfalls(self, candidates: Candidates) -> Floats:
        """Return how far each card's regression score is below the best.

        Only cards with many examples take part: the regression would swamp the others.
        """
        taught = self._topics.example_counts[candidates.cards] >= self._topics.typical_count / 4
        scores = candidates.features[-1]
        return np.asarray((scores.max(where=taught, initial=0) - scores) * taught)

    def _merge(
        self,
        evidence: Evidence,
        best_cards: list[int],
        cards: Numbers,
        groups: dict[int, tuple[int, str]],
    ) -> Numbers:
        """Return the cards without the equals of the best ones.

        For each of those, `groups` gets the card and the skill that its fit will name.
        """
        for place, card in enumerate(best_cards):
            if card not in groups and card in cards:
                skill, others = self._equals.find(evidence, card, cards, best_cards[: place + 1])
                groups[card] = min([card, *others]), skill
                cards = np.setdiff1d(cards, others) if others else cards
        return cards

    def _fit(self, card: int, closeness: float, regression: float, probability: float) -> float:
        """0 stays 0, the least acceptable level is `FLOOR_FIT`, and then a curve rises to 1."""
        level, floor = closeness, self._floors[0]
        if self._has_many[card]:
            level += REGRESSION_IN_LEVEL * (regression - closeness)
            floor = self._floors[1]
        if level >= floor:
            return 1 - (1 - FLOOR_FIT) * (max(0.0, 1 - level) / (1 - floor)) ** 2
        if probability >= LIKELY and level >= self._floors[0]:
            return FLOOR_FIT
        return FLOOR_FIT * level / floor
