"""Compares a text with every topic by a sentence model's vectors."""

import math

import numpy as np

from routebook.matching.contrast import learn_contrast
from routebook.matching.encoders import Encoder
from routebook.matching.evidence import Evidence, Floats, length_without
from routebook.matching.text import gist_of, trimmed
from routebook.matching.topics import Topics

RIDGE = 0.1
SIBLING_SHARE = 0.25
SHARPNESS = 2.0


class MeaningIndex:
    def __init__(self, topics: Topics, model: Encoder) -> None:
        self._model = model
        # A long description is met halfway: tasks of its length are read by their gist.
        forms = [
            form(text) for text in map(model.legible, topics.texts) for form in (trimmed, gist_of)
        ]
        both = model.encode_cards(forms)
        # What is left of "내일 7시" is a bare number, which the model likens to any short reply.
        both[[not any(map(str.isalpha, form)) for form in forms]] = 0
        vectors = _unit(both[::2] + both[1::2])
        sums = np.add.reduceat(vectors, topics.sizes.cumsum() - topics.sizes)
        self._centres = _unit(sums)
        with_rest = np.vecdot(vectors, sums[topics.topic_of_text]) - np.vecdot(vectors, vectors)
        lengths = np.linalg.norm(sums, axis=1)[topics.topic_of_text]
        closeness = with_rest / length_without(with_rest, lengths)
        self._contrasted = vectors[: topics.contrasted_texts].copy()
        similarity = _kernel(self._contrasted @ self._contrasted.T)
        self._contrast, contrast = learn_contrast(topics, similarity, RIDGE, SIBLING_SHARE)
        # For each of the cards' texts, the evidence for its topic had it been left out.
        self.held_out = Evidence(closeness, contrast)

    def can_read(self, words: list[str]) -> bool:
        """Whether most of the words, numbers aside, are in a script that the model knows."""
        return any(map(str.isalpha, "".join(words))) and self._model.can_read(" ".join(words))

    def compare(self, text: str) -> Evidence:
        vector = self._model.encode([gist_of(self._model.legible(text))])[0]
        return Evidence(self._centres @ vector, _kernel(self._contrasted @ vector) @ self._contrast)


def _kernel(cosines: Floats) -> Floats:
    """Lets near examples count for much more than far ones."""
    return np.asarray(np.exp(SHARPNESS * (cosines - 1)) - math.exp(-SHARPNESS))


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9))
