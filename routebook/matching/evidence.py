"""Measures how well a text fits each card, by words and, given a sentence model, by meaning."""

from typing import NamedTuple

import numpy as np

from routebook.matching.encoders import Encoder, Floats, times_each, unit
from routebook.matching.models import stored_vector
from routebook.matching.regression import Regression
from routebook.matching.text import gist_of, trimmed
from routebook.matching.topics import Topics
from routebook.matching.words import WordEvidence, WordIndex

WORDS_IN_CLOSENESS = 0.3


class Evidence(NamedTuple):
    """Each field has a row for each passage."""

    closeness: Floats  # to each topic, up to 1
    features: Floats  # by passage, measure and card; measure 0 is closeness
    kernel: Floats  # similarity to each known text
    subjects: list[int]

    def only(self, at: int) -> "Evidence":
        """Return the evidence of one passage, as a batch of one."""
        row = slice(at, at + 1)
        return Evidence(
            self.closeness[row], self.features[row], self.kernel[row], self.subjects[row]
        )


class Index:
    """The topics and texts as one sentence model sees them, or as words alone do."""

    def __init__(self, topics: Topics, words: WordIndex, encoder: Encoder | None) -> None:
        self._topics, self.encoder = topics, encoder
        if encoder:
            self._vectors = _text_vectors(topics, encoder)
            self._centres = unit(np.add.reduceat(self._vectors, topics.first_text))
        # The last two rows are for the regression, which is asked about the closest cards only.
        self._blank = np.zeros((1, 11 if encoder else 6, len(topics.agents)), np.float32)
        self._blank[0, -4:-2] = topics.sizes
        self.regression = Regression(topics, words.vectors, self._vectors if encoder else None)

    def compare(self, words: WordEvidence, vectors: Floats | None = None) -> Evidence:
        """Measure passages by their words and, if this index has a model, by their vectors."""
        topics, closeness, cosines = self._topics, words.closeness, None
        measures = [closeness, np.maximum.reduceat(words.cosines, topics.first_text, 1)]
        if vectors is not None:
            cosines = times_each(self._vectors, vectors)
            to_centres = times_each(self._centres, vectors)
            closeness = WORDS_IN_CLOSENESS * closeness + (1 - WORDS_IN_CLOSENESS) * to_centres
            nearest = np.maximum.reduceat(cosines, topics.first_text, 1)
            to_first = cosines.take(topics.first_text, 1)
            described = np.where(topics.is_example[topics.first_text], 0, to_first)
            measures = [closeness, nearest, to_centres, described, *measures]
        features = self._blank.repeat(len(closeness), 0)
        features[:, : len(measures)] = topics.by_card(np.array(measures)).swapaxes(0, 1)
        if vectors is not None:
            features[:, len(measures)] = topics.by_card(closeness, np.add) / topics.topic_counts
        kernel = self.regression.kernel(words.cosines, cosines)
        return Evidence(closeness, features, kernel, words.subjects)


def _text_vectors(topics: Topics, encoder: Encoder) -> Floats:
    """Return a unit vector for each text, or zeros for one that the model cannot read at all."""
    texts = [encoder.legible(text) for text in topics.texts]
    on_cards = [at for at, example in enumerate(topics.examples) if example is None]
    vectors = np.zeros((len(texts), encoder.dimensions), np.float32)
    # A long task is read by its gist, so a card's text gets the mean of its whole and its gist.
    both = encoder.encode_cards([form(texts[at]) for at in on_cards for form in (trimmed, gist_of)])
    vectors[on_cards] = both[::2] + both[1::2]
    for at, example in enumerate(topics.examples):
        if example:
            vectors[at] = stored_vector(example, encoder)
    # What is left of "내일 7시" is a bare number, which the model likens to any short reply.
    vectors[[not any(map(str.isalpha, text)) for text in texts]] = 0
    return unit(vectors)
