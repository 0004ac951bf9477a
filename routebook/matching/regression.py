"""A kernel ridge regression from texts to cards.

It scores a card near 1 for a text like its own and unlike other cards', and near 0 otherwise.
"""

import math

import numpy as np
from scipy.sparse import csr_array

from routebook.matching.cholesky import solve_in_place
from routebook.matching.encoders import Floats
from routebook.matching.topics import Numbers, Topics

WORDS_IN_KERNEL = 0.2
SHARPNESS = 2.5
RIDGE_BY_WORDS, RIDGE_BY_MEANING = 1.0, 0.1
LLM_RIDGE = 0.3  # added for an LLM's label, which is more often wrong
MAX_TEXTS = 11_000  # solving takes cubic time and square memory
CARDS_IN_GROUP = 250

_BLOCK = 400  # rows of the kernel that are computed at once


class Regression:
    """A large registry is solved in groups of cards, so that the cost grows with its size alone."""

    def __init__(self, topics: Topics, by_words: csr_array, by_meaning: Floats | None) -> None:
        count = len(topics.agents)
        groups = np.array_split(np.arange(count), max(1, count // CARDS_IN_GROUP))
        chosen = [_texts_of(topics, cards, int(MAX_TEXTS / len(groups) ** 0.5)) for cards in groups]
        width = max(map(len, chosen))
        self._group_of = np.arange(len(groups)).repeat(list(map(len, groups)))
        self._texts = np.zeros((len(groups), width), np.intp)
        self._weights = np.zeros((count, width), np.float32)
        for group, (cards, texts) in enumerate(zip(groups, chosen, strict=True)):
            self._texts[group, : len(texts)] = texts
            kernel = _gram(by_words[texts], None if by_meaning is None else by_meaning[texts])
            kernel[np.diag_indices_from(kernel)] += [
                (RIDGE_BY_WORDS if by_meaning is None else RIDGE_BY_MEANING)
                + (LLM_RIDGE if example and example.source in ("llm", "sample") else 0)
                for example in map(topics.examples.__getitem__, texts)
            ]
            own = [np.isin(topics.topic_of_text[texts], topics.of_card[card]) for card in cards]
            targets = np.array(own, np.float32).T
            self._weights[cards, : len(texts)] = solve_in_place(kernel, targets).T
        self._reads_every_text = self._texts.shape == (1, len(topics.texts))

    def scores(self, kernel: Floats, cards: Numbers) -> Floats:
        """Return each of the cards' score for a text with this similarity to every known text."""
        if not self._reads_every_text:
            kernels = kernel[self._texts][self._group_of[cards]]
            return np.asarray(np.vecdot(self._weights[cards], kernels))
        if len(self._weights) <= 2 * len(cards):
            return np.asarray(self._weights.dot(kernel).take(cards))
        return np.asarray(self._weights.take(cards, 0).dot(kernel))


def kernel_of(by_meaning: Floats, by_words: Floats) -> Floats:
    """Combine two cosines so that near texts count for much more than far ones."""
    sharpened = np.exp(SHARPNESS * (by_meaning - 1)) - math.exp(-SHARPNESS)
    return np.asarray((1 - WORDS_IN_KERNEL) * sharpened + WORDS_IN_KERNEL * by_words)


def _texts_of(topics: Topics, cards: Numbers, limit: int) -> Numbers:
    """Return the numbers of the cards' texts. Past the limit, topics take turns."""
    own = [topic for card in cards for topic in topics.of_card[card]]
    texts = np.flatnonzero(np.isin(topics.topic_of_text, own))
    places = texts - topics.first_text[topics.topic_of_text[texts]]
    return np.sort(texts[places.argsort(kind="stable")[:limit]])


def _gram(by_words: csr_array, by_meaning: Floats | None) -> Floats:
    """Return the texts' similarity to each other. Only the lower triangle is complete."""
    count = by_words.shape[0]
    kernel = np.zeros((count, count), np.float32)
    for start in range(0, count, _BLOCK):
        stop = start + _BLOCK
        block = (by_words[start:stop] @ by_words[:stop].T).toarray()
        if by_meaning is not None:
            block = kernel_of(by_meaning[start:stop] @ by_meaning[:stop].T, block)
        kernel[start:stop, :stop] = block
    return kernel
