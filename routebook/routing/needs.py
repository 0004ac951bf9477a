"""What `decide` returns when it needs an observation before it can choose."""

from msgspec import Struct

from routebook.schemas.choices import Scores
from routebook.schemas.rules import Tiebreaker


class NeedsMatch(Struct, frozen=True):
    """The matcher must say how well the task's text fits the agents."""

    allowed: frozenset[str] | None  # None: every agent


class NeedsVerdict(Struct, frozen=True):
    """The LLM must pick one of these agents."""

    tiebreaker: Tiebreaker
    among: tuple[str, ...]
    may_refuse: bool = False  # it may answer that none of them fits
    may_split: bool = False  # it is also asked for the separate requests in the text


class NeedsAdvice(Struct, frozen=True):
    """The route's strategy must rank or pick among these agents."""

    strategy: str
    relevant: tuple[Scores, ...]  # what the built-in stages found, best first
    others: tuple[Scores, ...]  # allowed by skills and trust, but not found relevant
    unavailable: frozenset[str] = frozenset()  # down or paused
    confidences: dict[str, int] = {}  # the built-in confidence in each of them


Needs = NeedsMatch | NeedsVerdict | NeedsAdvice
