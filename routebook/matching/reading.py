"""Chooses the passages of a task that say what it asks for, and classifies them."""

from collections.abc import Sequence
from itertools import islice
from operator import attrgetter

from routebook.matching.classifier import Classifier
from routebook.matching.clauses import without_asides
from routebook.matching.emails import message_of
from routebook.matching.parts import listed_together, parts_of, requests_in
from routebook.matching.passages import PASSAGE_CHARS, passages_of
from routebook.matching.ranking import Allowed, Ranked
from routebook.matching.text import is_content, words_of
from routebook.schemas.choices import Fit, Part

SHORT_CHARS = 2 * PASSAGE_CHARS  # a longer message is not cut into clauses
COVER_NOTE_WORDS = 3  # content words in a note such as "FYI, see below"
QUOTED_PROBABILITY = 0.7  # the most for a task that is judged by what it quotes

Reading = tuple[tuple[Fit, ...], tuple[int, ...], tuple[Part, ...]]

_BEST_FIT = attrgetter("best")


def read_tasks(classifier: Classifier, texts: Sequence[str], allowed: Allowed) -> list[Reading]:
    """Return each task's fits, their probabilities, and its requests if it has more than one."""
    messages = list(map(message_of, texts))
    requests = [without_asides(one) if len(one) <= SHORT_CHARS else one for one in messages]
    # Most tasks need only this first reading, so it is done for all of them at once.
    first_readings = _best_passages(classifier, list(map(passages_of, requests)), allowed)
    readings: list[Reading] = []
    for text, message, request, ranked in zip(
        texts, messages, requests, first_readings, strict=True
    ):
        if not ranked.is_relevant:
            if request != message:
                [ranked] = _best_passages(classifier, [passages_of(message)], allowed)
            request, ranked = _read_further(classifier, text, message, ranked, allowed)
        if len(request) <= SHORT_CHARS and (
            found := requests_in(classifier, request, ranked, allowed)
        ):
            parts = parts_of(text, found)
            readings.append((*listed_together(ranked, parts), parts))
        else:
            readings.append((*ranked.listing(), ()))
    return readings


def _read_further(
    classifier: Classifier, text: str, message: str, ranked: Ranked, allowed: Allowed
) -> tuple[str, Ranked]:
    """If the sender's own prose fits no agent, try the log lines or the quoted thread.

    "Please look at this:" leaves it to them to say what is wrong. Return the text that may be cut
    into requests, which is empty in that case, and the ranking.
    """
    passages = passages_of(message)
    if not ranked.is_relevant and (message != text or passages != [text]):
        if (with_logs := passages_of(message, with_logs=True)) != passages:
            return "", _best_passages(classifier, [with_logs], allowed)[0]
        if "\n" in text and sum(map(is_content, words_of(passages[0]))) <= COVER_NOTE_WORDS:
            [quoted] = _best_passages(classifier, [passages_of(text)], allowed)
            return "", quoted.doubted(QUOTED_PROBABILITY)
    return message, ranked


def _best_passages(
    classifier: Classifier, tasks: list[list[str]], allowed: Allowed
) -> list[Ranked]:
    """For each task, given as its passages, return the ranking of the one that fits best."""
    chosen = [own if len(own) == 1 else _worth_reading(classifier, own, allowed) for own in tasks]
    ranked = iter(classifier.read_many([passage for own in chosen for passage in own], allowed))
    return [max(islice(ranked, len(own)), key=_BEST_FIT) for own in chosen]


def _worth_reading(classifier: Classifier, passages: list[str], allowed: Allowed) -> list[str]:
    """Return the whole, its first and last sentence, and the sentence that words favour."""
    closeness = [max(own, default=0) for own in classifier.skim(passages[1:], allowed.cards)]
    likeliest = passages[1 + closeness.index(max(closeness))]
    return list(dict.fromkeys([*passages[:2], passages[-1], likeliest]))
