"""From evidence to the best few fits, on the one scale that the routing rules assume."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from routebook.matching.evidence import Evidence, Floats
from routebook.matching.topics import Topics
from routebook.schemas.choices import Fit
from routebook.schemas.rules import ONE

MAX_FITS = 5
MAX_TOPICS_READ = 64
FLOOR_FIT = 0.30  # what the least acceptable closeness maps to
REFUSED_SHARE = 0.035  # of the cards' own examples, each taken as a new task
MIN_CALIBRATION_EXAMPLES = 50
CLOSENESS_IN_ORDER = 0.5
CONTRAST_IN_LEVEL = 0.35
STRETCH = 2.0  # so that only a real toss-up falls within the margin of a tie
MAX_SETBACK = 0.25  # what losing to the best can cost: more than any margin of the rules
# A text with no content word, or only one, may be routed but is too slight to end a conversation.
CEILINGS = (0.38, 0.48)


class Ranked(NamedTuple):
    fits: tuple[Fit, ...]
    lead: float  # of the best over the first that other agents offer, in units of closeness

    @property
    def best(self) -> int:
        return self.fits[0].value if self.fits else 0


NOTHING = Ranked((), 0.0)


class Allowed(NamedTuple):
    agents: frozenset[str]
    barred: NDArray[np.intp]  # the topics that none of them has


class Tuning(NamedTuple):
    """What differs between evidence from words alone and evidence with meaning."""

    lenient_floor: float  # the least acceptable level, unless the cards' examples ask for more
    strictest_floor: float
    few_texts_bonus: float  # the centre of a few texts is further from any task than that of many


class Ranking:
    def __init__(self, topics: Topics, held_out: Evidence, tuning: Tuning) -> None:
        self._topics = topics
        levels = held_out.closeness.copy()
        contrasted = levels[: topics.contrasted_texts]
        contrasted += CONTRAST_IN_LEVEL * (held_out.contrast - contrasted)
        has_examples = np.array([topic.has_examples for topic in topics.all])
        examples = levels[topics.is_example & has_examples[topics.topic_of_text]]
        lenient = calibrated = tuning.lenient_floor
        self._trusts_contrast = len(examples) >= MIN_CALIBRATION_EXAMPLES
        if self._trusts_contrast:
            calibrated = float(
                np.clip(np.quantile(examples, REFUSED_SHARE), lenient, tuning.strictest_floor)
            )
        self._floors = [calibrated if topic.has_examples else lenient for topic in topics.all]
        self._floors[: topics.contrasted] = [calibrated] * topics.contrasted
        sizes = topics.sizes.astype(np.float32)
        self._bonus = tuning.few_texts_bonus / np.sqrt(sizes)
        if topics.contrasted:
            self._bonus[: topics.contrasted] = self._bonus[: topics.contrasted].min()
        place = {topic: at for at, topic in enumerate(topics.all)}
        self._skills_of = [[place[each] for each in topic.counts_towards] for topic in topics.all]

    def rank(self, evidence: Evidence, content_words: int, allowed: Allowed | None) -> Ranked:
        strength = self._strengths(evidence, allowed)
        ceiling = CEILINGS[content_words] if content_words < len(CEILINGS) else 1.0
        topics, contrasted = self._topics.all, self._topics.contrasted
        fits: list[Fit] = []
        covered: set[int] = set()
        top = best = lead = 0.0
        for at in _strongest(strength):
            topic = topics[at]
            if topic.cards <= covered:
                continue
            own = strength.item(at)
            if own == -np.inf:
                break
            level = evidence.closeness.item(at)
            if at < contrasted and self._trusts_contrast:
                level += CONTRAST_IN_LEVEL * (evidence.contrast.item(at) - level)
            fit = _on_scale(level, self._floors[at])
            if not fits:
                top, best, lead = own, min(fit, ceiling), level
            elif len(fits) == 1:
                lead = top - own
            fit = min(fit, best - min(STRETCH * (top - own), MAX_SETBACK))
            if fit <= 0 or (fit < FLOOR_FIT and len(fits) > 1):
                break
            agent = next(a for a in topic.agents if allowed is None or a in allowed.agents)
            if skills := self._skills_of[at]:
                topic = topics[max(skills, key=strength.item)]
            fits.append(Fit(agent, topic.skill, round(fit * ONE)))
            covered |= topic.cards
            if len(fits) == MAX_FITS:
                break
        return Ranked(tuple(sorted(fits, key=lambda fit: -fit.value)), lead)

    def _strengths(self, evidence: Evidence, allowed: Allowed | None) -> Floats:
        """What topics are ranked by.

        Contrast knows nothing of topics without examples. So it only orders its own, and its
        winner stands against the rest with the closeness of the closest.
        """
        strength: Floats = evidence.closeness + self._bonus
        if allowed:
            strength[allowed.barred] = -np.inf
        own = strength[: self._topics.contrasted]
        if not len(own) or (closest := own.item(own.argmax())) == -np.inf:
            return strength
        order = evidence.contrast + CLOSENESS_IN_ORDER * own
        np.add(order, closest - order.item(order.argmax()), out=own)
        return strength


def _strongest(strength: Floats) -> Iterator[int]:
    weakness = -strength
    if len(strength) <= 4 * MAX_TOPICS_READ:
        return map(int, weakness.argsort(kind="stable")[:MAX_TOPICS_READ])
    few = np.sort(weakness.argpartition(MAX_TOPICS_READ)[:MAX_TOPICS_READ])
    return map(int, few[weakness[few].argsort(kind="stable")])


def _on_scale(closeness: float, floor: float) -> float:
    """0 stays 0, the floor becomes `FLOOR_FIT`, and from there a curve rises to 1."""
    if closeness < floor:
        return FLOOR_FIT * closeness / floor
    return 1 - (1 - FLOOR_FIT) * (max(0.0, 1 - closeness) / (1 - floor)) ** 2
