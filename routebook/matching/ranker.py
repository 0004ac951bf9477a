"""A small network that turns the evidence for each candidate into the log odds that it is right.

Its weights come from `bench/train_ranker.py`, which fits them on many kinds of registry.
"""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from routebook.matching.encoders import Floats, times_each


class Ranker(NamedTuple):
    """One hidden layer, over a candidate's features, the best candidates', and the context."""

    own: Floats  # hidden units by features
    shared: Floats  # hidden units by each feature's maximum, then the context
    output: Floats  # by hidden units
    direct: Floats  # by features

    def log_odds(self, features: Floats, context: Floats) -> Floats:
        """Return each passage's and candidate's log odds against "none of these"."""
        shared = np.concatenate((np.maximum.reduce(features, 2), context), 1)
        hidden = self.own @ features
        hidden += times_each(self.shared, shared)[:, :, None]
        log_odds: Floats = self.output @ np.tanh(hidden, hidden) + self.direct @ features
        return log_odds


@cache
def load_ranker(name: str) -> Ranker:
    """Return the ranker for evidence from "words" alone, or with "meaning"."""
    weights = json.loads(files(__package__).joinpath("ranker.json").read_bytes())[name]
    return Ranker(**{key: np.array(value, np.float32) for key, value in weights.items()})
