"""Measures how well a text fits each card, by words and, given a sentence model, by meaning."""

import math
from typing import NamedTuple

import numpy as np

from routebook.matching.cholesky import solve_in_place
from routebook.matching.encoders import Encoder, Floats, unit
from routebook.matching.models import stored_vector
from routebook.matching.text import gist_of, trimmed
from routebook.matching.topics import Numbers, Topics
from routebook.matching.words import WordEvidence, WordIndex

WORDS_IN_CLOSENESS = 0.3
WORDS_IN_KERNEL = 0.2
SHARPNESS = 2.5
RIDGE_BY_WORDS, RIDGE_BY_MEANING = 1.0, 0.1
LLM_RIDGE = 0.3  # added for an LLM's label, which is more often wrong
MAX_REGRESSED_TEXTS = 11_000  # solving takes cubic time and square memory

_BLOCK = 1_000  # rows of the kernel that are computed at once


class Evidence(NamedTuple):
    closeness: Floats  # to each topic, up to 1
    features: Floats  # a row for each measure and a column for each card; row 0 is closeness
    kernel: Floats  # similarity to each text that the regression learned from
    subjects: int


class Index:
    """The topics and texts as one sentence model sees them, or as words alone do.

    It holds a kernel ridge regression from texts to cards. That scores a card near 1 for a text
    like its own and unlike other cards', and near 0 otherwise.
    """

    def __init__(self, topics: Topics, words: WordIndex, encoder: Encoder | None) -> None:
        self._topics, self.encoder = topics, encoder
        if encoder:
            self._vectors = _text_vectors(topics, encoder)
            self._centres = unit(np.add.reduceat(self._vectors, topics.first_text))
        self._regressed: Numbers | slice = slice(None)
        if len(topics.texts) > MAX_REGRESSED_TEXTS:  # topics take turns
            place = np.arange(len(topics.texts)) - topics.first_text[topics.topic_of_text]
            self._regressed = np.sort(place.argsort(kind="stable")[:MAX_REGRESSED_TEXTS])
        self._weights = self._regress(words)

    def compare(self, words: WordEvidence, vector: Floats | None = None) -> Evidence:
        """Measure a text by its words and, if this index has a model, by its vector."""
        topics, closeness, kernel = self._topics, words.closeness, words.cosines
        measures = [closeness, np.maximum.reduceat(words.cosines, topics.first_text)]
        if vector is not None:
            cosines, to_centres = self._vectors @ vector, self._centres @ vector
            closeness = WORDS_IN_CLOSENESS * closeness + (1 - WORDS_IN_CLOSENESS) * to_centres
            nearest = np.maximum.reduceat(cosines, topics.first_text)
            described = np.where(
                topics.is_example[topics.first_text], 0, cosines[topics.first_text]
            )
            measures = [closeness, nearest, to_centres, described, *measures]
            kernel = _kernel(cosines, words.cosines)
        features = topics.by_card(np.array(measures))
        if vector is not None:
            mean = topics.by_card(closeness, np.add) / topics.topic_counts
            features = np.vstack([features, mean], dtype=np.float32)
        return Evidence(closeness, features, kernel[self._regressed], words.subjects)

    def regression(self, evidence: Evidence, cards: Numbers) -> Floats:
        """Return the regression's score for each of the cards."""
        if len(self._weights) <= 4 * len(cards):
            return np.asarray(self._weights.dot(evidence.kernel).take(cards))
        return np.asarray(self._weights.take(cards, 0).dot(evidence.kernel))

    def _regress(self, words: WordIndex) -> Floats:
        topics, rows = self._topics, np.arange(len(self._topics.texts))[self._regressed]
        by_words = words.vectors[rows]
        by_meaning = self._vectors[rows] if self.encoder else None
        kernel = np.zeros((len(rows), len(rows)), np.float32)
        for start in range(0, len(rows), _BLOCK):  # only the lower triangle is read
            stop = start + _BLOCK
            block = (by_words[start:stop] @ by_words[:stop].T).toarray()
            if by_meaning is not None:
                block = _kernel(by_meaning[start:stop] @ by_meaning[:stop].T, block)
            kernel[start:stop, :stop] = block
        targets = np.zeros((len(rows), len(topics.agents)), np.float32)
        for at, row in enumerate(rows.tolist()):
            targets[at, topics.all[topics.topic_of_text[row]].cards] = 1
            example = topics.examples[row]
            kernel[at, at] += RIDGE_BY_MEANING if self.encoder else RIDGE_BY_WORDS
            kernel[at, at] += LLM_RIDGE if example and example.source in ("llm", "sample") else 0
        return np.ascontiguousarray(solve_in_place(kernel, targets).T)


def _text_vectors(topics: Topics, encoder: Encoder) -> Floats:
    """Return a unit vector for each text, or zeros for one that the model cannot read at all."""
    texts = [encoder.legible(text) for text in topics.texts]
    on_cards = [at for at, example in enumerate(topics.examples) if example is None]
    vectors = np.zeros((len(texts), encoder.dimensions), np.float32)
    # A long description is met halfway: tasks of its length are read by their gist.
    both = encoder.encode_cards([form(texts[at]) for at in on_cards for form in (trimmed, gist_of)])
    vectors[on_cards] = both[::2] + both[1::2]
    for at, example in enumerate(topics.examples):
        if example:
            vectors[at] = stored_vector(example, encoder)
    # What is left of "내일 7시" is a bare number, which the model likens to any short reply.
    vectors[[not any(map(str.isalpha, text)) for text in texts]] = 0
    return unit(vectors)


def _kernel(by_meaning: Floats, by_words: Floats) -> Floats:
    """Combine two cosines so that near texts count for much more than far ones."""
    sharpened = np.exp(SHARPNESS * (by_meaning - 1)) - math.exp(-SHARPNESS)
    return np.asarray((1 - WORDS_IN_KERNEL) * sharpened + WORDS_IN_KERNEL * by_words)
