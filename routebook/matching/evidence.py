"""What words and meaning each say about a text, in one shape so that the two can be blended."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from routebook.matching.sparse import Numbers

Floats = NDArray[np.float32]

WORDS_IN_CLOSENESS = 0.3
WORDS_IN_CONTRAST = 0.2


class Evidence(NamedTuple):
    closeness: Floats  # to each topic, up to 1
    contrast: Floats  # for each contrasted topic: near 1 for the right one, near 0 for the rest


def blend(words: Evidence, meaning: Evidence) -> Evidence:
    return Evidence(
        WORDS_IN_CLOSENESS * words.closeness + (1 - WORDS_IN_CLOSENESS) * meaning.closeness,
        WORDS_IN_CONTRAST * words.contrast + (1 - WORDS_IN_CONTRAST) * meaning.contrast,
    )


def length_without(with_rest: Numbers, sum_length: Numbers) -> Numbers:
    """The length of a sum without one of its unit vectors, given its product with the rest."""
    return np.asarray(np.sqrt(np.maximum(sum_length**2 - 2 * with_rest - 1, 1e-6)))
