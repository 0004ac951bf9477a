"""Puts closeness on the scale of fits that the routing rules' floor and margins assume."""

from typing import NamedTuple

from routebook.matching.topics import MANY_ON_A_CARD, Topics

FLOOR_FIT, BELOW_FLOOR = 0.30, 0.29
MANY_EXAMPLES = 50
REGRESSION_IN_LEVEL = 0.35
CLEAR_FIT = 0.6  # the ranker's doubt cannot refuse a text that fits so well
MIN_CLOSENESS = 0.05  # nor can its confidence make a text relevant that is further off
# With no word for its subject, or only one, a text says too little to leave a conversation.
CEILINGS = (0.38, 0.48)


class Floors(NamedTuple):
    """What a text must reach to be relevant. Words alone give lower numbers than meaning."""

    few_examples: float  # closeness
    many_examples: float  # closeness, mixed with the regression's score
    any_odds: float  # the ranker's odds that some agent fits; used with many examples
    no_subject: float  # closeness; a model likens "ok" and "hello" to anything


BY_WORDS = Floors(few_examples=0.08, many_examples=0.20, any_odds=0.5, no_subject=0)
BY_MEANING = Floors(few_examples=0.17, many_examples=0.30, any_odds=0.8, no_subject=0.33)


class FitScale:
    def __init__(self, topics: Topics, floors: Floors) -> None:
        self._floors = floors
        has_many = topics.is_example.sum() >= MANY_EXAMPLES
        self._has_many = (has_many & (topics.example_counts >= MANY_ON_A_CARD)).tolist()

    def fit(self, card: int, closeness: float, regression: float) -> float:
        """0 stays 0, the card's floor becomes `FLOOR_FIT`, and from there a curve rises to 1."""
        level, floor = closeness, self._floors.few_examples
        if self._has_many[card]:
            level += REGRESSION_IN_LEVEL * (regression - closeness)
            floor = self._floors.many_examples
        if level < floor:
            return FLOOR_FIT * level / floor
        return 1 - (1 - FLOOR_FIT) * (max(0.0, 1 - level) / (1 - floor)) ** 2

    def best(
        self, card: int, closeness: float, regression: float, subjects: int, any_odds: float
    ) -> float:
        """Return the best card's fit, which decides whether the text is refused."""
        fit, floors = self.fit(card, closeness, regression), self._floors
        if self._has_many[card]:
            if any_odds >= floors.any_odds and closeness >= MIN_CLOSENESS:
                fit = max(fit, FLOOR_FIT)
            elif fit < CLEAR_FIT:
                fit = min(fit, BELOW_FLOOR)
        elif not subjects and closeness < floors.no_subject:
            fit = min(fit, BELOW_FLOOR)
        return min(fit, CEILINGS[subjects]) if subjects < len(CEILINGS) else fit
