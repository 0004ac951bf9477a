"""Compares a text with every topic by the words that they share."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from routebook.matching.contrast import learn_contrast
from routebook.matching.evidence import Evidence, Floats, length_without
from routebook.matching.sparse import Numbers, Sparse, ranges
from routebook.matching.text import fragments_of, is_content, is_vague, stem_of, words_of
from routebook.matching.topics import Topics

COVERAGE_SHARE = 0.45  # of closeness; the rest is the cosine
RIDGE = 1.0
SIBLING_SHARE = 0.5
VAGUE_WEIGHT = 0.4
ENOUGH_TEXTS = 150  # with these, contrast learns which words matter better than a list can say
FUNCTION_WEIGHT = 0.65
FUNCTION_RARITY = 2.5  # a function word is never rarer than this, however few cards use it
CACHE_BYTES = 64 << 20
CACHE_WORDS = 50_000

_TOTALS = 5


class WordIndex:
    """TF-IDF over fragments of words.

    Closeness is the cosine with a topic's centre, together with coverage: the share of the text's
    content whose stems the topic has. Coverage lets two words find a long description.
    Every score is a sum over the text's words, so each word's part is worked out once and kept.
    """

    def __init__(self, topics: Topics) -> None:
        self._count = len(topics.all)
        self._vague_weight = VAGUE_WEIGHT if topics.contrasted_texts < ENOUGH_TEXTS else 1.0
        vocabulary: dict[str, int] = {}
        self._fragments: dict[str, int] = {}
        self._stems: dict[str, int] = {}
        text, word = _number(map(words_of, topics.texts), vocabulary)
        owner, fragment = _number(map(fragments_of, vocabulary), self._fragments)
        _, stem = _number(([stem_of(each)] for each in vocabulary), self._stems)
        content = np.array([self._tells(each) for each in vocabulary], bool)

        # From here on, an entry is one fragment of one word of one text.
        sizes = np.bincount(owner, minlength=len(vocabulary))
        entries = ranges((sizes.cumsum() - sizes)[word], sizes[word])
        entry_text = text.repeat(sizes[word])
        self._rarity = _rarity(fragment[entries], topics.group[topics.topic_of_text[entry_text]])
        weights = _weights(self._rarity[fragment], sizes[owner], content[owner])
        weights *= np.array([self._emphasis(each) for each in vocabulary])[owner]
        texts = Sparse(fragment[entries], entry_text, weights[entries], len(topics.texts))
        texts.normalise_columns()

        # The centres, and each text's cosine with the rest of its own.
        topic = topics.topic_of_text[texts.columns]
        self._centres = Sparse(texts.rows, topic, texts.values, self._count)
        shared = texts.values * (self._centres.at(texts.rows, topic) - texts.values)
        counted = np.bincount(fragment, content[owner])[texts.rows] > 0
        lengths = self._centres.normalise_columns()[topics.topic_of_text]
        rest = length_without(np.bincount(texts.columns, shared), lengths)
        cosine = np.bincount(texts.columns, shared * counted) / rest

        # The stems, and how much of each text the rest of its topic covers.
        topic = topics.topic_of_text[text]
        self._stem_uses = Sparse(stem[word], topic, np.ones(len(word)), self._count)
        self._described = set(stem[word[~topics.is_example[text]]].tolist())
        mass = (np.bincount(owner, weights**2) * content)[word]
        elsewhere = self._stem_uses.at(stem[word], topic) > 1
        coverage = np.bincount(text, mass * elsewhere) / (np.bincount(text, mass) + 1e-9)
        closeness = (1 - COVERAGE_SHARE) * cosine + COVERAGE_SHARE * coverage

        self._contrasted = texts.first_columns(topics.contrasted_texts)
        self._contrast, contrast = learn_contrast(
            topics, self._contrasted.column_products(), RIDGE, SIBLING_SHARE
        )
        # For each of the cards' texts, the evidence for its topic had it been left out.
        self.held_out = Evidence(closeness.astype(np.float32), contrast)
        part_bytes = 4 * (2 * self._count + topics.contrasted + _TOTALS)
        self._part = lru_cache(min(CACHE_WORDS, CACHE_BYTES // part_bytes))(self._work_out)

    def compare(self, words: list[str]) -> tuple[Evidence, int]:
        """The evidence of one or more words, and how many of them say what it is about."""
        total = np.add.reduce(list(map(self._part, words)))
        mass, content_mass, content_words, subjects, incidental = total[-_TOTALS:].tolist()
        count, length = self._count, math.sqrt(mass)
        if not content_words:
            # "Who are you?" has nothing else to go by. Squared, only a near copy counts.
            product = sum(self._centres.add_rows(*self._vector(word)) for word in words)
            total[:count] = product**2 / length
        closeness = total[:count] * ((1 - COVERAGE_SHARE) / length)
        closeness += total[count : 2 * count] * (COVERAGE_SHARE / (content_mass or 1))
        if subjects == incidental == 1:  # "What about Paris?", and a card's example names Paris
            subjects = 0
        elif subjects == 1 and not any(map(str.isdigit, words)):
            subjects = content_words  # "weather today" asks, and "account number 4417" answers
        return Evidence(closeness, total[2 * count : -_TOTALS] / length), int(subjects)

    def _work_out(self, word: str) -> Floats:
        """A word's part in each cosine, coverage and contrast, then in the totals."""
        count, content = self._count, self._tells(word)
        fragments, weights = self._vector(word)
        mass = weights @ weights
        part = np.zeros(2 * count + self._contrast.shape[1] + _TOTALS, np.float32)
        stem, subject = self._stems.get(stem_of(word)), is_content(word) and not is_vague(word)
        incidental = subject and stem is not None and stem not in self._described
        part[-_TOTALS:] = mass, mass * content, is_content(word), subject, incidental
        if fragments.max() < 0:
            return part
        if content:
            part[:count] = self._centres.add_rows(fragments, weights)
        if content and stem is not None:
            start, stop = self._stem_uses.rows.searchsorted((stem, stem + 1))
            part[count + self._stem_uses.columns[start:stop]] = mass
        if self._contrast.size:
            similarity = self._contrasted.add_rows(fragments, weights).astype(np.float32)
            part[2 * count : -_TOTALS] = similarity @ self._contrast
        return part

    def _vector(self, word: str) -> tuple[Numbers, Numbers]:
        """The word's fragments, -1 for one that no card has, and their weights."""
        fragments = np.array([self._fragments.get(each, -1) for each in fragments_of(word)])
        weights = _weights(self._rarity[fragments], len(fragments), self._tells(word))
        return fragments, weights * self._emphasis(word)

    def _emphasis(self, word: str) -> float:
        return self._vague_weight if is_content(word) and is_vague(word) else 1.0

    def _tells(self, word: str) -> bool:
        """A number is mostly somebody's order or date, but "form 1099" on a card is a subject."""
        return is_content(word) or (word.isdigit() and word in self._stems)


def _number(lists: Iterable[list[str]], numbers: dict[str, int]) -> tuple[Numbers, Numbers]:
    """For each string in the lists: which list it is in, and its number, new or known."""
    numbered = [[numbers.setdefault(each, len(numbers)) for each in one] for one in lists]
    which = np.arange(len(numbered)).repeat([len(one) for one in numbered])
    return which, np.array([number for one in numbered for number in one], np.intp)


def _rarity(fragments: Numbers, groups: Numbers) -> Numbers:
    """Each fragment's inverse frequency among groups of siblings; last, an unknown fragment's."""
    group_count = groups.max() + 1
    frequency = np.bincount(np.unique(fragments * group_count + groups) // group_count)
    return np.asarray(1 + np.log((group_count + 1) / (np.append(frequency, 1) + 1)))


def _weights(rarity: Numbers, word_size: Numbers | int, content: Numbers | bool) -> Numbers:
    """A long word has more fragments, and must not weigh more for that."""
    slight = FUNCTION_WEIGHT * np.minimum(rarity, FUNCTION_RARITY)
    return np.where(content, rarity / np.sqrt(word_size), slight)
