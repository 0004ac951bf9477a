"""Finds the separate requests in a text, and ranks a text that has several."""

from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

from routebook.matching.classifier import Classifier
from routebook.matching.clauses import joints_of
from routebook.matching.ranking import MAX_UNSURE_FITS, Allowed, Ranked
from routebook.schemas.choices import Fit, Part
from routebook.schemas.rules import ONE

MAX_PARTS, MAX_JOINTS = 8, 12
MIN_WORDS = 2
MIN_RIVALRY = 0.15  # a text in which the runner-up has less share is not searched
# What each side of a cut must reach to be a request: first by words, then in full.
BY_WORDS, MIN_PROBABILITY, MIN_FIT = 0.15, 0.5, 3_800
# A side that is this close to the other side's card, next to its own, is about the same matter.
SAME_MATTER = 0.6
SETBACK = 500  # keeps the other requests' agents from tying with the first


class Clause(NamedTuple):
    text: str
    ranked: Ranked


def requests_in(classifier: Classifier, text: str, whole: Ranked, allowed: Allowed) -> list[Clause]:
    """Cut the text where both sides are clear requests for different agents. Empty if nowhere."""
    if whole.rivalry < MIN_RIVALRY:
        return []
    best, likeliest = BY_WORDS, None
    for start, end in joints_of(text)[:MAX_JOINTS]:
        sides = text[:start], text[end:]
        if min(len(side.split()) for side in sides) >= MIN_WORDS:
            left, right = (classifier.read(side, allowed, by_words=True) for side in sides)
            if min(left.confidence, right.confidence) > best and _are_unrelated(left, right):
                best, likeliest = min(left.confidence, right.confidence), sides
    requests: list[Clause] = []
    for side in likeliest or ():
        ranked = classifier.read(side, allowed)
        if inner := requests_in(classifier, side, ranked, allowed):
            requests += inner
        elif ranked.confidence >= MIN_PROBABILITY and ranked.best >= MIN_FIT:
            requests.append(Clause(side, ranked))
        else:
            return []
    pairs = pairwise(request.ranked for request in requests)
    return requests if len(requests) <= MAX_PARTS and all(starmap(_are_unrelated, pairs)) else []


def _are_unrelated(one: Ranked, other: Ranked) -> bool:
    return bool(
        one.closeness[other.card] < SAME_MATTER * one.closeness[one.card]
        and other.closeness[one.card] < SAME_MATTER * other.closeness[other.card]
    )


def parts_of(text: str, requests: list[Clause]) -> tuple[Part, ...]:
    """Locate the requests in the task's text, which may have more words around and among theirs."""
    parts, end = [], 0
    for request, ranked in requests:
        if (start := text.find(request, end)) >= 0:
            end = start + len(request)
        else:
            for word in request.split():
                if (at := text.find(word, end)) >= 0:
                    start, end = at if start < 0 else start, at + len(word)
        parts.append(
            Part(start if start >= 0 else end, end, ranked.fits[0], ranked.probabilities[0])
        )
    return tuple(parts)


def ranked_together(whole: Ranked, parts: tuple[Part, ...]) -> Ranked:
    """Put the parts' agents first. None is right for all, so they share the probability."""
    rank = {fit.agent: place for place, fit in enumerate(whole.fits)}
    found: dict[str, tuple[Fit, int]] = {}
    for part in sorted(parts, key=lambda part: rank.get(part.fit.agent, len(rank))):
        found.setdefault(part.fit.agent, (part.fit, part.probability // len(parts)))
    left = ONE - sum(probability for _, probability in found.values())
    for fit, probability in zip(whole.fits, whole.probabilities, strict=True):
        found.setdefault(fit.agent, (fit, probability * left // ONE))
    fits, probabilities = zip(*list(found.values())[:MAX_UNSURE_FITS], strict=True)
    most = fits[0].value - SETBACK
    values = accumulate((min(most, fit.value) for fit in fits[1:]), min, initial=fits[0].value)
    lowered = (Fit(fit.agent, fit.skill, value) for fit, value in zip(fits, values, strict=True))
    return Ranked(tuple(lowered), probabilities)
