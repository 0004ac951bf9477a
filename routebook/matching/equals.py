"""Decides, for one text, which cards share a fit because they offer the same skill."""

import numpy as np

from routebook.matching.encoders import Floats
from routebook.matching.evidence import Evidence, Index
from routebook.matching.topics import MANY_ON_A_CARD, Numbers, Topics

# The share of the best card's closeness that an equal reaches, by how it describes the skill.
SAME_WORDS_SHARE, OTHER_WORDS_SHARE = 0.45, 0.7
UNEQUAL_REGRESSION = 0.5  # the gap at which two cards' examples show that they are not equals


class Equals:
    """Each method is about one passage. `closeness` is to each topic."""

    def __init__(self, topics: Topics, index: Index) -> None:
        self._topics, self._index = topics, index
        self._skills = [[at for at in own if topics.all[at].skill] for own in topics.of_card]
        self._is_shared = [len(topics.offering[topic.skill]) > 1 for topic in topics.all]
        self._is_on_card = np.array([not topic.learned for topic in topics.all])
        self.are_possible = any(self._is_shared[at] for own in self._skills for at in own)

    def own_skill(self, closeness: Floats, card: int) -> str:
        """Return the card's closest skill, unless naming it would give other cards the fit."""
        at = self._closest_skill(closeness, card)
        return "" if at is None or self._is_shared[at] else self._topics.all[at].skill

    def find(
        self, evidence: Evidence, card: int, among: Numbers, ahead: list[int]
    ) -> tuple[str, list[int]]:
        """Return the skill that the card's fit names, and the cards that thereby share the fit.

        Those that offer its closest skill do, unless its own words or examples set it above one of
        them. The cards that rank `ahead` have a better fit already.
        """
        topics, closeness = self._topics, evidence.closeness[0]
        at = self._closest_skill(closeness, card)
        if at is None or not self._is_shared[at]:
            return self.own_skill(closeness, card), []
        if topics.all[max(topics.of_card[card], key=closeness.item)].is_correction:
            return "", []
        skill = topics.all[at]
        is_other = topics.mask(topics.offering[skill.skill])
        is_other[ahead] = False
        others = among[is_other[among]]
        to_cards = topics.by_card(closeness * self._is_on_card)
        share = np.where(topics.mask(skill.cards)[others], SAME_WORDS_SHARE, OTHER_WORDS_SHARE)
        if (to_cards[others] < share * to_cards[card]).any():
            return "", []
        if len(taught := others[topics.imported_counts[others] >= MANY_ON_A_CARD]):
            scores = self._index.regression.scores(evidence.kernel[0], np.append(taught, card))
            if scores[-1] - scores.min() >= UNEQUAL_REGRESSION:
                return "", []
        return skill.skill, others.tolist()

    def _closest_skill(self, closeness: Floats, card: int) -> int | None:
        own = self._skills[card]
        return max(own, key=closeness.item) if len(own) > 1 else own[0] if own else None
