"""Learns what sets a topic's examples apart from other topics'."""

import numpy as np

from routebook.matching.evidence import Floats
from routebook.matching.topics import Topics


def learn_contrast(
    topics: Topics, similarity: Floats, ridge: float, sibling_share: float
) -> tuple[Floats, Floats]:
    """Kernel ridge regression from the contrasted texts' `similarity`, which it overwrites.

    A text should score 1 for its topic, `sibling_share` for that topic's siblings, and else 0.
    Returns the weights, and the best score that each text would get had it been left out.
    """
    group = topics.group[: topics.contrasted]
    wanted = np.where(group[:, None] == group, np.float32(sibling_share), np.float32(0))
    np.fill_diagonal(wanted, 1)
    targets = wanted[topics.topic_of_text[: topics.contrasted_texts]]
    similarity[np.diag_indices_from(similarity)] += ridge
    inverse = np.linalg.inv(similarity).astype(np.float32, copy=False)
    weights = inverse @ targets
    held_out = targets - weights / inverse.diagonal()[:, None]
    return weights, held_out.max(axis=1, initial=0)
