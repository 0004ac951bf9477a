"""Adjusts the ranker's log odds to one registry, from examples that were held out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from routebook.matching.topics import Numbers

MIN_CASES = 10
PRIOR_WEIGHTS = np.array([10.0, 0.05, 1.0])  # of leaving each number as it is
# Examples seldom include tasks that no agent fits, though traffic does.
ASSUMED_UNFIT_SHARE = 0.01


class Calibration(NamedTuple):
    scale: float = 1.0
    regression: float = 0.0  # the weight of a candidate's shortfall in regression score
    shift: float = 0.0

    def adjusted(self, log_odds: Numbers, shortfalls: Numbers) -> Numbers:
        return self.scale * log_odds - self.regression * shortfalls + self.shift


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
