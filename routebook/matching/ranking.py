"""From evidence to the best few fits, on the one scale that the routing rules assume."""

from typing import NamedTuple

import numpy as np

from routebook.matching.evidence import Evidence
from routebook.matching.sparse import Numbers
from routebook.matching.topics import Topics
from routebook.schemas.choices import Fit
from routebook.schemas.rules import ONE

MAX_FITS = 5
FLOOR_FIT = 0.30  # what the least acceptable level maps to
REFUSED_SHARE = 0.035  # of the cards' own examples, each taken as a new task
MIN_CALIBRATION_EXAMPLES = 50
CLOSENESS_IN_ORDER = 0.5
CONTRAST_IN_LEVEL = 0.35
STRETCH = 2.0  # so that only a real toss-up falls within the margin of a tie
MAX_SETBACK = 0.25  # what losing to the best can cost: more than any margin of the rules
# A taught example is an exception to the cards: it must win its paraphrases, and only those.
TAUGHT_REACH, TAUGHT_BOOST = 0.55, 0.5
# With no word for its subject, or only one, a text may be routed but says too little to be sure of.
CEILINGS = (0.38, 0.48)

_OUT = -np.inf


class Ranked(NamedTuple):
    fits: tuple[Fit, ...]
    lead: float  # of the best over the first that other agents offer, in units of closeness

    @property
    def best(self) -> int:
        return self.fits[0].value if self.fits else 0


NOTHING = Ranked((), 0.0)


class Allowed(NamedTuple):
    agents: frozenset[str]
    barred: Numbers  # the topics that none of them has


class Tuning(NamedTuple):
    """What differs between evidence from words alone and evidence with meaning."""

    lenient_floor: float  # the least acceptable level, unless the cards' examples ask for more
    strictest_floor: float
    few_texts_bonus: float  # the centre of a few texts is further from any task than that of many


class Ranking:
    """Two questions are kept apart. Strength: which topic is best? Level: is it good enough?"""

    def __init__(self, topics: Topics, held_out: Evidence, tuning: Tuning) -> None:
        self._topics = topics
        self._bonus = (tuning.few_texts_bonus / np.sqrt(topics.sizes)).astype(np.float32)
        self._bonus[: topics.contrasted] = self._bonus[: topics.contrasted].min(initial=1)
        self._bonus[topics.first_taught :] = 0

        self._floors = [tuning.lenient_floor] * len(topics.all)
        self._levels_with_contrast = 0
        has_examples = np.array([topic.has_examples for topic in topics.all])
        examples = topics.is_example & has_examples[topics.topic_of_text]
        if examples.sum() >= MIN_CALIBRATION_EXAMPLES:
            levels = held_out.closeness.copy()
            contrasted = levels[: topics.contrasted_texts]
            contrasted += CONTRAST_IN_LEVEL * (held_out.contrast - contrasted)
            floor = min(np.quantile(levels[examples], REFUSED_SHARE), tuning.strictest_floor)
            has_examples[: topics.contrasted] = True
            self._floors = np.maximum(has_examples * floor, tuning.lenient_floor).tolist()
            self._levels_with_contrast = topics.contrasted

    def rank(self, evidence: Evidence, subjects: int, allowed: Allowed | None) -> Ranked:
        topics, strength = self._topics, self._strengths(evidence, allowed)
        fits: list[Fit] = []
        top = best = lead = 0.0
        while len(fits) < MAX_FITS and (own := strength.item(at := int(strength.argmax()))) > _OUT:
            level = evidence.closeness.item(at)
            if at < self._levels_with_contrast:
                level += CONTRAST_IN_LEVEL * (evidence.contrast.item(at) - level)
            fit = _on_scale(level, self._floors[at])
            if not fits:
                ceiling = CEILINGS[subjects] if subjects < len(CEILINGS) else 1
                top, best, lead = own, min(fit, ceiling), level
            elif len(fits) == 1:
                lead = top - own
            value = round(ONE * min(fit, best - min(STRETCH * (top - own), MAX_SETBACK)))
            # The runner-up is kept even if it is not relevant: it helps to explain a decision.
            if value <= 0 or (value < FLOOR_FIT * ONE and len(fits) > 1):
                break
            names = topics.all[at].agents
            agent = next(name for name in names if name in allowed.agents) if allowed else names[0]
            at = max(topics.counts_towards[at], key=strength.item, default=at)
            fits.append(Fit(agent, topics.all[at].skill, value))
            strength[topics.covered_by(at)] = _OUT
        return Ranked(tuple(sorted(fits, key=lambda fit: -fit.value)), lead)

    def _strengths(self, evidence: Evidence, allowed: Allowed | None) -> Numbers:
        """Contrast knows nothing of topics without examples, and would swamp them.

        So it only orders its own, and its winner meets the rest with the closeness of the closest.
        """
        strength: Numbers = evidence.closeness + self._bonus
        if len(taught := strength[self._topics.first_taught :]):
            taught += TAUGHT_BOOST * np.maximum(taught - TAUGHT_REACH, 0)
        if allowed:
            strength[allowed.barred] = _OUT
        own = strength[: self._topics.contrasted]
        if len(own) and (closest := own.item(own.argmax())) > _OUT:
            order = evidence.contrast + CLOSENESS_IN_ORDER * own
            np.add(order, closest - order.item(order.argmax()), out=own)
        return strength


def _on_scale(level: float, floor: float) -> float:
    """0 stays 0, the floor becomes `FLOOR_FIT`, and from there a curve rises to 1."""
    if level < floor:
        return FLOOR_FIT * level / floor
    return 1 - (1 - FLOOR_FIT) * (max(0.0, 1 - level) / (1 - floor)) ** 2
