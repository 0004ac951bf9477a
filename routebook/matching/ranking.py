"""From evidence to ranked fits, on the scale that the routing rules assume, with probabilities."""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from routebook.matching.calibration import Calibration, Case, without_examples
from routebook.matching.encoders import Floats
from routebook.matching.equals import Equals
from routebook.matching.evidence import Evidence, Index
from routebook.matching.fit_scale import BELOW_FLOOR, BY_MEANING, BY_WORDS, FLOOR_FIT, FitScale
from routebook.matching.ranker import load_ranker
from routebook.matching.topics import Numbers, Topics
from routebook.schemas.choices import Fit
from routebook.schemas.rules import ONE

SHORTLIST = 24  # cards that the ranker is asked about
MAX_FITS, MAX_UNSURE_FITS = 5, 20
SURE = 0.9  # with a lower probability an LLM may be asked, and needs the longer list

FIT_PER_LOG_ODDS = 0.08  # so that only a real toss-up falls within the margin of a tie
MAX_SETBACK = 0.25  # what losing to the best can cost: more than any margin of the rules
# Calibration sees no task for an untaught card, and underrates it once the others are well taught.
UNTAUGHT_LOG_ODDS, WELL_TAUGHT = 1.3, 50
MERGES = 3  # rounds of ranking again without equals
# A correction is an exception to the cards: it must win its paraphrases, and only those.
CORRECTION_REACH, CORRECTION_LOG_ODDS = 0.5, 25

Listing = tuple[tuple[Fit, ...], tuple[int, ...]]  # fits, and their probabilities

Row = tuple[float, int, float, float]  # odds, card, closeness, regression
_FIRST = itemgetter(0)


class Ranked(NamedTuple):
    """The outcome for a passage. Most are only compared, so their fits are listed on demand."""

    best: float  # the best fit
    confidence: float  # its probability
    card: int  # its card
    closeness: Floats  # to each card
    rows: list[Row]  # of the candidates, best first
    listing: Callable[[], Listing]

    @property
    def is_relevant(self) -> bool:
        return self.best >= FLOOR_FIT

    def doubted(self, most: float) -> "Ranked":
        """Return the same fits, with probabilities scaled so that the best is at most `most`."""
        share = most / max(most, self.confidence)

        def listing() -> Listing:
            fits, probabilities = self.listing()
            return fits, tuple(int(share * each) for each in probabilities)

        return self._replace(confidence=share * self.confidence, listing=listing)


NOTHING = Ranked(0, 0, 0, np.zeros(1, np.float32), [], lambda: ((), ()))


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
        rough = (evidence.features[0] + evidence.features[1]).take(cards)
        cards = cards.take(rough.argpartition(-SHORTLIST)[-SHORTLIST:])
    features = evidence.features.take(cards, 1)
    features[-1] = scores = index.regression.scores(evidence.kernel, cards)
    features[-2] = scores * topics.evenness[0]
    return Candidates(cards, features, context)


class Ranking:
    """Ranks cards by the evidence of one index."""

    def __init__(self, topics: Topics, index: Index, *, foreign: bool) -> None:
        self._topics, self.index, self._foreign = topics, index, foreign
        self._ranker = load_ranker("meaning" if index.encoder else "words")
        self._scale = FitScale(topics, BY_MEANING if index.encoder else BY_WORDS)
        self._equals = Equals(topics, index)
        self._lacks_examples = index.encoder and topics.is_example.sum() < len(topics.described)
        allowance = UNTAUGHT_LOG_ODDS * min(1, topics.mean_learned / WELL_TAUGHT)
        self._allowances = allowance * topics.is_untaught
        self.calibration: Calibration | None = None
        corrections = np.array([topic.is_correction for topic in topics.all])
        self._is_correction = corrections if corrections.any() else None

    def case(self, evidence: Evidence, agent: str | None) -> Case:
        """Return how a held-out example for the agent is ranked."""
        topics = self._topics
        candidates = shortlist(topics, self.index, evidence, topics.described, self._foreign)
        log_odds = self._log_odds(candidates, len(topics.described))
        names = [topics.agents[card] for card in candidates.cards]
        kept = [at for at, own in enumerate(names) if own]
        right = next((place for place, at in enumerate(kept) if agent in names[at]), None)
        return Case(log_odds[kept], self._shortfalls(candidates)[kept], right)

    def rank(self, evidence: Evidence, allowed: Allowed) -> Ranked:
        candidates, odds, any_odds = self._score(evidence, allowed.cards)
        groups: dict[int, tuple[int, str]] = {}
        if self._equals.are_possible:
            # Equals share one fit, so the best of them is ranked again without the others.
            cards = allowed.cards
            for _ in range(MERGES):
                ranked = candidates.cards[(-odds).argsort(kind="stable")].tolist()
                fewer = self._merge(evidence, ranked[:MAX_FITS], cards, groups)
                if len(fewer) == len(cards):
                    break
                candidates, odds, any_odds = self._score(evidence, cards := fewer)

        features, names, each_odds = candidates.features, allowed.names, odds.tolist()
        columns = each_odds, candidates.cards.tolist(), features[0].tolist(), features[-1].tolist()
        rows: list[Row] = sorted(zip(*columns, strict=False), key=_FIRST, reverse=True)
        # A text that is most like the examples for no agent fits none.
        most = 1.0 if rows[0][1] in names else BELOW_FLOOR
        if not (rows := [row for row in rows if row[2] > 0 and row[1] in names]):
            return NOTHING
        top, card, closeness, regressed = rows[0]
        best = min(most, self._scale.best(card, closeness, regressed, evidence.subjects, any_odds))
        total = 1 + sum(each_odds)
        listing = partial(self._list, evidence, names, groups, rows, best, ONE / total)
        return Ranked(best, top / total, card, evidence.features[0], rows, listing)

    def _list(
        self,
        evidence: Evidence,
        names: dict[int, str],
        groups: dict[int, tuple[int, str]],
        rows: list[Row],
        best: float,
        per_odds: float,
    ) -> Listing:
        fits: list[Fit] = []
        top, value = rows[0][0], best
        for odds, card, closeness, regressed in rows[:MAX_FITS]:
            if fits:
                setback = min(FIT_PER_LOG_ODDS * math.log(top / odds), MAX_SETBACK)
                value = min(value, best - setback, self._scale.fit(card, closeness, regressed))
                # The runner-up is kept even if it is not relevant: it helps to explain a decision.
                if value < FLOOR_FIT and len(fits) > 1:
                    break
            card, skill = groups.get(card) or (card, self._equals.own_skill(evidence, card))
            fits.append(Fit(names[card], skill, round(ONE * value) if value * ONE > 1 else 1))
        if per_odds * top < SURE * ONE and (rest := rows[len(fits) : MAX_UNSURE_FITS]):
            # These are listed only for an LLM to choose from. Their fits fall off with their odds.
            scale = ONE * max(0, value) / rows[min(len(fits), MAX_FITS - 1)][0]
            fits += [
                Fit(names[card], groups[card][1] if card in groups else "", int(scale * odds) or 1)
                for odds, card, _, _ in rest
            ]
        return tuple(fits), tuple([int(per_odds * row[0]) for row in rows[: len(fits)]])

    def _score(self, evidence: Evidence, cards: Numbers) -> tuple[Candidates, Floats, float]:
        """Return the candidates, their odds, and the odds that any of them is right."""
        candidates = shortlist(self._topics, self.index, evidence, cards, self._foreign)
        log_odds = self._log_odds(candidates, len(cards))
        odds = np.exp(log_odds)
        any_odds = sum(odds.tolist())
        if not self.calibration and self._is_correction is None:
            return candidates, odds, any_odds
        if self.calibration:
            log_odds = self.calibration.adjusted(log_odds, self._shortfalls(candidates))
            log_odds += self._allowances[candidates.cards]
            any_odds = self.calibration.adjusted_for_refusal(any_odds)
        if self._is_correction is not None:
            near = self._topics.by_card(evidence.closeness * self._is_correction)[candidates.cards]
            log_odds += CORRECTION_LOG_ODDS * np.maximum(near - CORRECTION_REACH, 0)
        return candidates, np.exp(log_odds, dtype=float), any_odds

    def _log_odds(self, candidates: Candidates, count: int) -> Floats:
        log_odds = self._ranker.log_odds(candidates.features, candidates.context)
        if self._lacks_examples:
            return without_examples(log_odds, candidates.features[0], count, self._foreign)
        return log_odds

    def _shortfalls(self, candidates: Candidates) -> Floats:
        """Return how far each card's regression score is below the best.

        Untaught cards take no part: the regression would swamp them.
        """
        taught = ~self._topics.is_untaught[candidates.cards]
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
