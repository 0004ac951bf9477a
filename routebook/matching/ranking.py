"""Ranks the cards for a batch of passages, and gives each a fit and a probability.

A batch shares the cost of each NumPy call. No step mixes its rows, so a passage gets exactly the
same numbers in any batch.
"""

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
MAX_SETBACK = 0.25  # the most that lower odds take off a fit: more than any margin of the rules
# Calibration sees no task for a card without learned examples, and so underrates it. Such a card
# gets these log odds in addition, in full once the other cards have this many examples each.
UNTAUGHT_LOG_ODDS, WELL_TAUGHT = 1.3, 50
MERGES = 3  # rounds of ranking again without equals
# A correction is an exception to the cards: it must win its paraphrases, and only those. So it adds
# these log odds for each unit of closeness above its reach.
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
    """Each field has a row for each passage."""

    cards: Numbers
    features: Floats  # by passage, measure and candidate: closeness first, the regression last
    context: Floats


class Scored(NamedTuple):
    """One passage's candidates."""

    rows: list[Row]  # best first
    total_odds: float
    any_odds: float  # that any candidate is right, as the decision to refuse sees it


def shortlist(
    topics: Topics, index: Index, evidence: Evidence, cards: Numbers, foreign: bool
) -> Candidates:
    """Return the cards that are closest to each passage, with the ranker's inputs for them."""
    size = math.log(len(cards)) / 4
    context = [
        (1, foreign, size, math.log1p(subjects) / 2, *topics.evenness)
        for subjects in evidence.subjects
    ]
    if len(cards) > SHORTLIST:
        rough = (evidence.features[:, 0] + evidence.features[:, 1]).take(cards, 1)
        chosen = cards.take(rough.argpartition(-SHORTLIST)[:, -SHORTLIST:])
        features = np.array([evidence.features[at].take(own, 1) for at, own in enumerate(chosen)])
    else:
        chosen, features = cards[None].repeat(len(context), 0), evidence.features.take(cards, 2)
    for at in range(len(context)):
        features[at, -1] = index.regression.scores(evidence.kernel[at], chosen[at])
    features[:, -2] = features[:, -1] * topics.evenness[0]
    return Candidates(chosen, features, np.array(context, np.float32))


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
        """Return how one held-out example for the agent is ranked."""
        topics = self._topics
        candidates = shortlist(topics, self.index, evidence, topics.described, self._foreign)
        log_odds = self._log_odds(candidates, len(topics.described))
        names = [topics.agents[card] for card in candidates.cards[0]]
        kept = [at for at, own in enumerate(names) if own]
        right = next((place for place, at in enumerate(kept) if agent in names[at]), None)
        return Case(log_odds[0, kept], self._shortfalls(candidates)[0, kept], right)

    def rank(self, evidence: Evidence, allowed: Allowed) -> list[Ranked]:
        """Return the outcome for each passage."""
        scored = enumerate(self._score(evidence, allowed.cards))
        return [self._outcome(evidence, at, one, allowed) for at, one in scored]

    def _outcome(self, evidence: Evidence, at: int, scored: Scored, allowed: Allowed) -> Ranked:
        names, cards = allowed
        groups: dict[int, tuple[int, str]] = {}
        if self._equals.are_possible:
            # Equals share one fit, so the best of them is ranked again without the others.
            own = evidence.only(at)
            for _ in range(MERGES):
                fewer = self._merge(own, [row[1] for row in scored.rows[:MAX_FITS]], cards, groups)
                if len(fewer) == len(cards):
                    break
                [scored] = self._score(own, cards := fewer)

        rows, total_odds, any_odds = scored
        # A text that is most like the examples for no agent fits none.
        most = 1.0 if rows[0][1] in names else BELOW_FLOOR
        if not (rows := [row for row in rows if row[2] > 0 and row[1] in names]):
            return NOTHING
        top, card, closeness, regressed = rows[0]
        subjects, total = evidence.subjects[at], 1 + total_odds
        best = min(most, self._scale.best(card, closeness, regressed, subjects, any_odds))
        to_topics = evidence.closeness[at]
        listing = partial(self._list, to_topics, names, groups, rows, best, ONE / total)
        return Ranked(best, top / total, card, evidence.features[at, 0], rows, listing)

    def _list(
        self,
        to_topics: Floats,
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
            card, skill = groups.get(card) or (card, self._equals.own_skill(to_topics, card))
            fits.append(Fit(names[card], skill, round(ONE * value) if value * ONE > 1 else 1))
        if per_odds * top < SURE * ONE and (rest := rows[len(fits) : MAX_UNSURE_FITS]):
            # These are listed only for an LLM to choose from. Their fits fall off with their odds.
            scale = ONE * max(0, value) / rows[min(len(fits), MAX_FITS - 1)][0]
            fits += [
                Fit(names[card], groups[card][1] if card in groups else "", int(scale * odds) or 1)
                for odds, card, _, _ in rest
            ]
        return tuple(fits), tuple([int(per_odds * row[0]) for row in rows[: len(fits)]])

    def _score(self, evidence: Evidence, cards: Numbers) -> list[Scored]:
        """Return each passage's candidates among the cards, with their odds."""
        candidates = shortlist(self._topics, self.index, evidence, cards, self._foreign)
        log_odds = self._log_odds(candidates, len(cards))
        odds = np.exp(log_odds).tolist()
        totals: list[float] = list(map(sum, odds))
        any_odds = totals
        if self.calibration:
            log_odds = self.calibration.adjusted(log_odds, self._shortfalls(candidates))
            log_odds += self._allowances[candidates.cards]
            any_odds = list(map(self.calibration.adjusted_for_refusal, any_odds))
        if self._is_correction is not None:
            to_cards = self._topics.by_card(evidence.closeness * self._is_correction)
            near = np.take_along_axis(to_cards, candidates.cards, 1)
            log_odds += CORRECTION_LOG_ODDS * np.maximum(near - CORRECTION_REACH, 0)
        if self.calibration or self._is_correction is not None:
            odds = np.exp(log_odds, dtype=float).tolist()
            totals = list(map(sum, odds))
        closeness, regressed = candidates.features[:, 0], candidates.features[:, -1]
        rows = map(zip, odds, candidates.cards.tolist(), closeness.tolist(), regressed.tolist())
        best_first = [sorted(own, key=_FIRST, reverse=True) for own in rows]
        return list(map(Scored, best_first, totals, any_odds))

    def _log_odds(self, candidates: Candidates, count: int) -> Floats:
        log_odds = self._ranker.log_odds(candidates.features, candidates.context)
        if self._lacks_examples:
            return without_examples(log_odds, candidates.features[:, 0], count, self._foreign)
        return log_odds

    def _shortfalls(self, candidates: Candidates) -> Floats:
        """Return how far each card's regression score is below the best.

        Untaught cards take no part: the regression would swamp them.
        """
        taught = ~self._topics.is_untaught[candidates.cards]
        scores = candidates.features[:, -1]
        return np.asarray((scores.max(1, keepdims=True, where=taught, initial=0) - scores) * taught)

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
                cards = cards[~self._topics.mask(others)[cards]] if others else cards
        return cards
