"""Adjusts the ranker's log odds to one registry: from held-out examples, or else by its size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from routebook.matching.topics import Numbers

MIN_CASES = 10
PRIOR_WEIGHTS = np.array([10.0, 0.05, 0.3])  # of leaving each number as it is
# Examples seldom include tasks that no agent fits, though traffic does.
ASSUMED_UNFIT_SHARE = 0.01

FEW_CARDS, MANY_CARDS = 12, 30
RANKER_AMONG_FEW, RANKER_AMONG_MANY = 0.87, 0.5  # the weight of its log odds
CLOSENESS_AMONG_MANY, EVEN_CLOSENESS = 13.5, 0.17  # its weight, and where it adds nothing


def without_examples(log_odds: Numbers, closeness: Numbers, cards: int, foreign: bool) -> Numbers:
    """Adjust the log odds of a registry that has fewer examples than cards.

    A few such cards are mostly one company's, whose duties overlap in ways that they do not state,
    so the ranker is too sure. Among many, it is too cautious on cards unlike those that it was
    fitted to, and closeness, which needs no fitting, takes half of its say. A text in another
    language shares no words with the cards, so its closeness is too low for that.
    """
    many = 0 if foreign else min(1, max(0, cards - FEW_CARDS) / (MANY_CARDS - FEW_CARDS))
    weight = RANKER_AMONG_FEW + many * (RANKER_AMONG_MANY - RANKER_AMONG_FEW)
    return weight * log_odds + many * CLOSENESS_AMONG_MANY * (closeness - EVEN_CLOSENESS)


class Calibration(NamedTuple):
    scale: float = 1.0
    regression: float = 0.0  # the weight of a candidate's shortfall in regression score
    shift: float = 0.0

    def adjusted(self, log_odds: Numbers, shortfalls: Numbers) -> Numbers:
        return self.scale * log_odds - self.regression * shortfalls + self.shift

    def adjusted_for_refusal(self, any_odds: float) -> float:
        """Adjust the odds that any agent fits, but only in part: few examples are for no agent."""
        return math.pow(any_odds, max(self.scale, 0.6)) * math.exp(min(self.shift / 2, 1.5))


class Case(NamedTuple):
    log_odds: Numbers  # of each candidate
    shortfalls: Numbers
    right: int | None  # the right candidate's place; None if it is not among them


def fit_calibration(cases: Sequence[Case]) -> Calibration:
    """Return the likeliest calibration, given a prior that favours no change."""
    from scipy.optimize import minimize

    shape = len(cases), max(len(case.log_odds) for case in cases)
    log_odds, shortfalls, is_right = np.full(shape, -99.0), np.zeros(shape), np.zeros(shape, bool)
    for row, case in enumerate(cases):
        log_odds[row, : len(case.log_odds)] = case.log_odds
        shortfalls[row, : len(case.log_odds)] = case.shortfalls
        is_right[row] = np.arange(shape[1]) == case.right

    def loss(guess: Numbers) -> float:
        adjusted = Calibration(*guess).adjusted(log_odds, shortfalls)
        odds = np.exp(adjusted)
        observed = np.log1p(odds.sum(axis=1)).sum() - adjusted[is_right].sum()
        # Each case once more, as if its agent were not registered.
        unfit = np.log1p(odds.sum(axis=1, where=~is_right)).sum()
        prior = PRIOR_WEIGHTS @ (guess - Calibration()) ** 2
        return float(observed + ASSUMED_UNFIT_SHARE * unfit + prior)

    bounds = [(0.2, 3), (0, 20), (-8, 8)]
    return Calibration(*minimize(loss, Calibration(), bounds=bounds).x.tolist())
