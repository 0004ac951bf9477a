"""Compares a text with every topic and every known text by the words that they share."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.sparse import csr_array, diags_array

from routebook.matching.encoders import Floats
from routebook.matching.text import fragments_of, is_content, is_vague, stem_of, words_of
from routebook.matching.topics import Numbers, Topics

COVERAGE_SHARE = 0.45  # of closeness; the rest is the cosine
VAGUE_WEIGHT = 0.4
ENOUGH_EXAMPLES = 150  # with these, regression learns which words matter better than a list says
FUNCTION_WEIGHT = 0.65
FUNCTION_RARITY = 2.5  # a function word is never rarer than this, however few cards use it
CACHE_BYTES = 64 << 20
CACHE_WORDS, CACHE_FUNCTION_WORDS = 50_000, 256

_TOTALS = 5

Key = TypeVar("Key")


class WordEvidence(NamedTuple):
    """Each field has a row for each passage."""

    closeness: Floats  # to each topic, up to 1
    cosines: Floats  # with each known text
    subjects: list[int]  # the number of words that say what the passage is about

    def take(self, rows: list[int]) -> "WordEvidence":
        subjects = [self.subjects[at] for at in rows]
        return WordEvidence(self.closeness.take(rows, 0), self.cosines.take(rows, 0), subjects)


class WordIndex:
    """TF-IDF over fragments of words.

    Closeness is the cosine with a topic's centre, together with coverage: the share of the text's
    content whose stems the topic has. Coverage lets two words find a long description.
    Every score is a sum over the text's words, so each word's part is computed once and cached.
    """

    def __init__(self, topics: Topics) -> None:
        # A word's part is one array: the totals, and then these three sections.
        self._centres = slice(_TOTALS, _TOTALS + len(topics.all))
        self._coverage = slice(self._centres.stop, self._centres.stop + len(topics.all))
        self._texts = slice(self._coverage.stop, self._coverage.stop + len(topics.texts))
        self._vague_weight = VAGUE_WEIGHT if topics.is_example.sum() < ENOUGH_EXAMPLES else 1.0
        vocabulary: dict[str, int] = {}
        self._fragments: dict[str, int] = {}
        self._stems: dict[str, int] = {}
        text_words = _incidence(map(words_of, topics.texts), vocabulary)
        word_fragments = _incidence(map(fragments_of, vocabulary), self._fragments)
        word_stems = _incidence(([stem_of(word)] for word in vocabulary), self._stems)
        topic_texts = _incidence(([at] for at in topics.topic_of_text.tolist()), {}).T
        card_topics = _incidence(((tuple(topic.cards),) for topic in topics.all), {}).T

        # A fragment's rarity among cards. The last entry is that of an unknown fragment.
        uses = (card_topics @ topic_texts @ text_words @ word_fragments).tocsr()
        frequency = np.append(np.bincount(uses.indices), 1)
        self._rarity = 1 + np.log((uses.shape[0] + 1) / (frequency + 1))

        sizes = np.diff(word_fragments.indptr)
        content = np.array([self._counts_as_content(word) for word in vocabulary]).repeat(sizes)
        weights = _weights(self._rarity[word_fragments.indices], sizes.repeat(sizes), content)
        word_fragments.data[:] = weights * np.repeat(list(map(self._emphasis, vocabulary)), sizes)
        self.vectors = _unit_rows(text_words @ word_fragments)
        self._texts_with = self.vectors.T.tocsr()
        self._centres_with = _unit_rows(topic_texts @ self.vectors).T.tocsr()

        text_stems = text_words @ word_stems
        self._topics_with = (topic_texts @ text_stems).T.tocsr()
        self._described = set(text_stems[np.flatnonzero(~topics.is_example)].indices.tolist())
        cached_words = min(CACHE_WORDS, CACHE_BYTES // (4 * self._texts.stop))
        self._part = lru_cache(cached_words)(self._part_of)
        self._to_centres = lru_cache(CACHE_FUNCTION_WORDS)(
            lambda word: _row_sum(self._centres_with, *self._vector(word))
        )

    def compare(self, passages: Sequence[list[str]]) -> WordEvidence:
        """Return the evidence of each passage, which is given as its words."""
        return self._compare(passages, self._part, self._texts.stop)

    def closeness(self, passages: Sequence[list[str]]) -> Floats:
        """Return only `compare`'s closeness, in time that does not grow with the examples."""
        part_of, width = self._part, self._coverage.stop
        return self._compare(passages, lambda word: part_of(word)[:width], width).closeness

    def _compare(
        self, passages: Sequence[list[str]], part_of: Callable[[str], Floats], width: int
    ) -> WordEvidence:
        sums = np.zeros((len(passages), width), np.float32)
        scales: list[float] = []
        all_subjects = []
        for at, words in enumerate(passages):
            total = sums[at]
            for word in words:
                total += part_of(word)
            mass, content_mass, content_words, subjects, incidental = total[:_TOTALS].tolist()
            length = math.sqrt(mass) or 1
            if not content_words:
                # "Who are you?" has nothing else to go by. Squared, only a near copy counts.
                total[self._centres] = sum(map(self._to_centres, words)) ** 2 / length
            if subjects == incidental == 1:  # "What about Paris?", and a card's example names Paris
                subjects = 0
            elif subjects == 1 and not any(map(str.isdigit, words)):
                subjects = content_words  # "weather today" asks, and "account number 4417" answers
            all_subjects.append(int(subjects))
            scales += (1 - COVERAGE_SHARE) / length, COVERAGE_SHARE / (content_mass or 1), length
        by = np.array(scales, np.float32)[:, None]
        closeness = sums[:, self._centres] * by[0::3] + sums[:, self._coverage] * by[1::3]
        return WordEvidence(closeness, sums[:, self._texts] / by[2::3], all_subjects)

    def _part_of(self, word: str) -> Floats:
        """Return a word's part in the totals, in each topic's closeness and each text's cosine."""
        content = self._counts_as_content(word)
        fragments, weights = self._vector(word)
        mass = weights @ weights
        part = np.zeros(self._texts.stop, np.float32)
        stem, subject = self._stems.get(stem_of(word)), is_content(word) and not is_vague(word)
        incidental = subject and stem is not None and stem not in self._described
        part[:_TOTALS] = mass, mass * content, is_content(word), subject, incidental
        if fragments.max() < 0:
            return part
        if content:
            part[self._centres] = _row_sum(self._centres_with, fragments, weights)
        if content and stem is not None:
            start, stop = self._topics_with.indptr[stem : stem + 2]
            part[self._coverage.start + self._topics_with.indices[start:stop]] = mass
        part[self._texts] = _row_sum(self._texts_with, fragments, weights)
        return part

    def _vector(self, word: str) -> tuple[Numbers, Numbers]:
        """Return the word's fragments, -1 for one that no text has, and their weights."""
        fragments = np.array([self._fragments.get(each, -1) for each in fragments_of(word)])
        weights = _weights(self._rarity[fragments], len(fragments), self._counts_as_content(word))
        return fragments, weights * self._emphasis(word)

    def _emphasis(self, word: str) -> float:
        return self._vague_weight if is_content(word) and is_vague(word) else 1.0

    def _counts_as_content(self, word: str) -> bool:
        """A number is mostly somebody's order or date, but "form 1099" on a card is a subject."""
        return is_content(word) or (word.isdigit() and word in self._stems)


def _incidence(rows: Iterable[Iterable[Key]], numbers: dict[Key, int]) -> csr_array:
    """Return a matrix with a 1 for each item of each row. New items are added to `numbers`."""
    numbered = [[numbers.setdefault(item, len(numbers)) for item in row] for row in rows]
    columns = np.array([number for row in numbered for number in row], np.int32)
    bounds = np.cumsum([0, *map(len, numbered)], dtype=np.int32)
    ones = np.ones(len(columns), np.float32)
    return csr_array((ones, columns, bounds), (len(numbered), len(numbers)))


def _unit_rows(matrix: csr_array) -> csr_array:
    return (diags_array(matrix.power(2).sum(axis=1) ** -0.5) @ matrix).tocsr()


def _row_sum(matrix: csr_array, rows: Numbers, weights: Numbers) -> Numbers:
    """Return `weights @ matrix[rows]`, in a fraction of SciPy's time. Row -1 is empty."""
    starts = matrix.indptr[rows]
    counts = np.maximum(matrix.indptr[rows + 1] - starts, 0)
    cells = (starts + counts - counts.cumsum()).repeat(counts)
    cells += np.arange(len(cells))
    products = matrix.data[cells] * weights.repeat(counts)
    return np.bincount(matrix.indices[cells], products, matrix.shape[1])


def _weights(rarity: Numbers, word_size: Numbers | int, content: Numbers | bool) -> Numbers:
    """A long word has more fragments, and must not weigh more for that."""
    slight = FUNCTION_WEIGHT * np.minimum(rarity, FUNCTION_RARITY)
    return np.where(content, rarity / np.sqrt(word_size), slight)
