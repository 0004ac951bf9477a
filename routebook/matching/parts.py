"""Finds the separate requests in a text, and ranks a text that has several."""

import math
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

from routebook.matching.classifier import Classifier
from routebook.matching.clauses import Joint, joints_of
from routebook.matching.ranking import MAX_UNSURE_FITS, Allowed, Listing, Ranked
from routebook.schemas.choices import Fit, Part
from routebook.schemas.limits import CHILDREN
from routebook.schemas.rules import ONE

MAX_JOINTS = 12
MIN_WORDS = 2
MAX_RIVALS = 8
MIN_PROBABILITY = 0.6  # that the agents of two neighbouring clauses are both right
# A clause that is this close to its neighbour's card, next to its own, is about the same matter.
SAME_MATTER = 0.8
# Words that are this much closer to one request's card than to the other's stay with that request.
BELONGS = 0.15
SETBACK = 500  # keeps the other requests' agents from tying with the first


class Hints(NamedTuple):
    """What makes a cut worth trying. Without a model, words must make both sides clear."""

    rival_share: float  # of the best card's regression score and closeness, that another reaches
    contrast: float  # by words: how much closer each side is to its card than to the other's
    by_chance: float  # more contrast, for each factor of e by which there are more than a few cards


BY_WORDS, BY_MEANING = Hints(0.27, 0.1, 0.09), Hints(0.1, 0.015, 0.06)
FEW_CARDS = 10


class Clause(NamedTuple):
    text: str
    ranked: Ranked


def requests_in(
    classifier: Classifier,
    text: str,
    whole: Ranked,
    allowed: Allowed,
    joints: list[Joint] | None = None,
) -> list[Clause]:
    """Cut the text where both sides are clear requests for different agents. Empty if nowhere."""
    share, contrast, by_chance = BY_MEANING if classifier.has_model else BY_WORDS
    if len(allowed.cards) > FEW_CARDS:
        contrast += by_chance * math.log(len(allowed.cards) / FEW_CARDS)
    if len(rivals := _rivals(whole, share, contrast)) < 2:
        return []
    joints = joints_of(text) if joints is None else joints
    if not (cut := _likeliest_cut(classifier, text, joints, rivals, contrast)):
        return []
    requests: list[Clause] = []
    for side, own_joints in _sides(text, joints, cut):
        ranked = classifier.read(side, allowed)
        if inner := requests_in(classifier, side, ranked, allowed, own_joints):
            requests += inner
        elif ranked.is_relevant and ranked.confidence >= MIN_PROBABILITY:
            requests.append(Clause(side, ranked))
        else:
            return []
    pairs = pairwise(request.ranked for request in requests)
    return requests if len(requests) <= CHILDREN and all(starmap(_are_separate, pairs)) else []


def _rivals(whole: Ranked, share: float, contrast: float) -> list[int]:
    """Return the cards that may account for a part of the text."""
    if not (rows := whole.rows[:MAX_RIVALS]):
        return []
    near, regressed = max(share * rows[0][2], 0.75 * contrast), share * max(0, rows[0][3])
    return [card for _, card, closeness, score in rows if closeness > near and score > regressed]


def _sides(text: str, joints: list[Joint], cut: Joint) -> list[tuple[str, list[Joint]]]:
    """Return each side with its joints. A side alone may not show its list or its condition."""
    at = joints.index(cut)
    later = [Joint(start - cut.end, end - cut.end, rank) for start, end, rank in joints[at + 1 :]]
    return [(text[: cut.start], joints[:at]), (text[cut.end :], later)]


def _likeliest_cut(
    classifier: Classifier, text: str, joints: list[Joint], cards: list[int], contrast: float
) -> Joint | None:
    """Return the joint between two sides whose words point clearly to different cards, if any."""
    # A detail usually follows its request, so the later of two equal joints is preferred.
    joints = sorted(joints, key=lambda joint: (joint.strength, joint.start), reverse=True)
    sides = {joint: (text[: joint.start], text[joint.end :]) for joint in joints}
    cuts = [cut for cut in joints if all(len(side.split()) >= MIN_WORDS for side in sides[cut])]
    if not (cuts := cuts[:MAX_JOINTS]):
        return None
    closeness = classifier.skim([side for cut in cuts for side in sides[cut]], cards)
    best, clearest, pair = contrast, None, []
    for cut, left, right in zip(cuts, closeness[::2], closeness[1::2], strict=True):
        first, second = left.index(max(left)), right.index(max(right))
        contrast = min(left[first] - left[second], right[second] - right[first])
        if contrast > best:
            best, clearest, pair = contrast, cut, [cards[first], cards[second]]
    if not clearest:
        return None
    # Words cannot place a number or a town. Move the cut to a preferred joint, unless that takes
    # words away from the request to which they belong.
    for cut in cuts[: cuts.index(clearest)]:
        between = text[min(cut, clearest).end : max(cut, clearest).start]
        [[to_left, to_right]] = classifier.skim([between], pair)
        if (to_left - to_right if cut < clearest else to_right - to_left) < BELONGS:
            return cut
    return clearest


def _are_separate(one: Ranked, other: Ranked) -> bool:
    return bool(
        one.confidence * other.confidence >= MIN_PROBABILITY
        and one.closeness[other.card] < SAME_MATTER * one.closeness[one.card]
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
        fits, probabilities = ranked.listing()
        parts.append(Part(start if start >= 0 else end, end, fits[0], probabilities[0]))
    return tuple(parts)


def listed_together(whole: Ranked, parts: tuple[Part, ...]) -> Listing:
    """Put the parts' agents first. None is right for all, so they share the probability."""
    listing = whole.listing()
    rank = {fit.agent: place for place, fit in enumerate(listing[0])}
    found: dict[str, tuple[Fit, int]] = {}
    for part in sorted(parts, key=lambda part: rank.get(part.fit.agent, len(rank))):
        found.setdefault(part.fit.agent, (part.fit, part.probability // len(parts)))
    left = ONE - sum(probability for _, probability in found.values())
    for fit, probability in zip(*listing, strict=True):
        found.setdefault(fit.agent, (fit, probability * left // ONE))
    fits, probabilities = zip(*list(found.values())[:MAX_UNSURE_FITS], strict=True)
    most = fits[0].value - SETBACK
    values = accumulate((min(most, fit.value) for fit in fits[1:]), min, initial=fits[0].value)
    lowered = (Fit(fit.agent, fit.skill, value) for fit, value in zip(fits, values, strict=True))
    return tuple(lowered), probabilities
