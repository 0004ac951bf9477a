"""Chooses the passages of a task that say what it asks for, and classifies them."""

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


def read_task(
    classifier: Classifier, text: str, allowed: Allowed
) -> tuple[tuple[Fit, ...], tuple[int, ...], tuple[Part, ...]]:
    """Return the task's fits, their probabilities, and its requests if it has more than one."""
    message, ranked = _read_message(classifier, text, allowed)
    if len(message) <= SHORT_CHARS and (found := requests_in(classifier, message, ranked, allowed)):
        parts = parts_of(text, found)
        return *listed_together(ranked, parts), parts
    return *ranked.listing(), ()


def _read_message(classifier: Classifier, text: str, allowed: Allowed) -> tuple[str, Ranked]:
    """Return the sender's own words that count, if any do, and the ranking."""
    message = message_of(text)
    if len(message) <= SHORT_CHARS and (plain := without_asides(message)) != message:
        ranked = _best_passage(classifier, passages_of(plain), allowed)
        if ranked.is_relevant:
            return plain, ranked
    passages = passages_of(message)
    ranked = _best_passage(classifier, passages, allowed)
    if not ranked.is_relevant and (message != text or passages != [text]):
        # "Please look at this:" leaves it to the log or the thread below to say what is wrong.
        if (with_logs := passages_of(message, with_logs=True)) != passages:
            return "", _best_passage(classifier, with_logs, allowed)
        if "\n" in text and sum(map(is_content, words_of(passages[0]))) <= COVER_NOTE_WORDS:
            quoted = _best_passage(classifier, passages_of(text), allowed)
            return "", quoted.doubted(QUOTED_PROBABILITY)
    return message, ranked


def _best_passage(classifier: Classifier, passages: list[str], allowed: Allowed) -> Ranked:
    if len(passages) == 1:
        return classifier.read(passages[0], allowed)
    # The model is spent on the whole, its two ends, and the one sentence that words favour.
    likeliest = max(passages[1:], key=lambda one: max([0, *classifier.skim(one, allowed.cards)]))
    chosen = dict.fromkeys([*passages[:2], passages[-1], likeliest])
    return max((classifier.read(one, allowed) for one in chosen), key=lambda ranked: ranked.best)
