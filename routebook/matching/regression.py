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
RIDGE_BY_WORDS, RIDGE_BY_SQUARED_WORDS, RIDGE_BY_MEANING = 1.0, 0.3, 0.1
# On words alone, a squared cosine rewards combinations of words, which take many examples to learn.
# It takes over gradually, and wholly from these numbers of examples: in all, and for each card.
SQUARED_FROM, SQUARED_FROM_EACH = 2_000, 30
LLM_RIDGE = 0.3  # added for an LLM's label, which is more often wrong
MAX_TEXTS = 11_000  # solving takes cubic time and square memory
CARDS_IN_GROUP = 250

_BLOCK = 256  # columns of the kernel that are computed at once


class Regression:
    """A large registry is solved in groups of cards, so that the cost grows with its size alone."""

    def __init__(self, topics: Topics, by_words: csr_array, by_meaning: Floats | None) -> None:
        learned = sum(example is not None for example in topics.examples)
        self._squared_share = min(
            1, learned / SQUARED_FROM, topics.mean_learned / SQUARED_FROM_EACH
        )
        ridge = RIDGE_BY_WORDS + self._squared_share * (RIDGE_BY_SQUARED_WORDS - RIDGE_BY_WORDS)
        count = len(topics.agents)
        groups = np.array_split(np.arange(count), max(1, count // CARDS_IN_GROUP))
        chosen = [_texts_of(topics, cards, int(MAX_TEXTS / len(groups) ** 0.5)) for cards in groups]
        width = max(map(len, chosen))
        self._group_of = np.arange(len(groups)).repeat(list(map(len, groups)))
        self._texts = np.zeros((len(groups), width), np.intp)
        self._weights = np.zeros((count, width), np.float32)
        for group, (cards, texts) in enumerate(zip(groups, chosen, strict=True)):
            self._texts[group, : len(texts)] = texts
            kernel = self._gram(by_words[texts], None if by_meaning is None else by_meaning[texts])
            kernel[np.diag_indices_from(kernel)] += [
                (ridge if by_meaning is None else RIDGE_BY_MEANING)
                + (LLM_RIDGE if example and example.source in ("llm", "sample") else 0)
                for example in map(topics.examples.__getitem__, texts)
            ]
            is_own = np.zeros((len(topics.all), len(cards)), bool)
            for column, card in enumerate(cards):
                is_own[topics.of_card[card], column] = True
            targets = is_own[topics.topic_of_text[texts]].astype(np.float32)
            self._weights[cards, : len(texts)] = solve_in_place(kernel, targets).T
        self._reads_every_text = self._texts.shape == (1, len(topics.texts))

    def kernel(self, by_words: Floats, by_meaning: Floats | None) -> Floats:
        """Turn cosines into similarities, in which near texts count for much more than far ones."""
        if by_meaning is None:
            share = self._squared_share
            return by_words * (1 - share + share * by_words) if share else by_words
        sharpened = np.exp(SHARPNESS * (by_meaning - 1)) - math.exp(-SHARPNESS)
        return np.asarray((1 - WORDS_IN_KERNEL) * sharpened + WORDS_IN_KERNEL * by_words)

    def scores(self, kernel: Floats, cards: Numbers) -> Floats:
        """Return each of the cards' score for a text with this similarity to every known text."""
        if not self._reads_every_text:
            kernels = kernel[self._texts][self._group_of[cards]]
            return np.asarray(np.vecdot(self._weights[cards], kernels))
        if len(self._weights) <= 4 * len(cards):  # copying a row costs more than multiplying it
            return np.asarray(self._weights.dot(kernel).take(cards))
        return np.asarray(self._weights.take(cards, 0).dot(kernel))

    def _gram(self, by_words: csr_array, by_meaning: Floats | None) -> Floats:
        """Return the texts' similarity to each other. Only the lower triangle is complete."""
        count = by_words.shape[0]
        kernel = np.zeros((count, count), np.float32)
        for start in range(0, count, _BLOCK):
            block = slice(start, start + _BLOCK)
            # SciPy multiplies by a dense matrix several times faster than by a sparse one.
            used = np.unique(by_words[block].indices)
            columns = by_words[start:][:, used]
            words = columns @ columns[:_BLOCK].T.toarray("C")
            meaning = None if by_meaning is None else by_meaning[start:] @ by_meaning[block].T
            kernel[start:, block] = self.kernel(words, meaning)
        return kernel


def _texts_of(topics: Topics, cards: Numbers, limit: int) -> Numbers:
    """Return the numbers of the cards' texts. Past the limit, topics take turns."""
    own = [topic for card in cards for topic in topics.of_card[card]]
    texts = np.flatnonzero(np.isin(topics.topic_of_text, own))
    places = texts - topics.first_text[topics.topic_of_text[texts]]
    return np.sort(texts[places.argsort(kind="stable")[:limit]])
