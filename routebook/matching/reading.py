"""Chooses the passages of a task that say what it asks for, and classifies them."""

from routebook.matching.classifier import Classifier
from routebook.matching.clauses import without_asides
from routebook.matching.emails import message_of
from routebook.matching.parts import parts_of, ranked_together, requests_in
from routebook.matching.passages import PASSAGE_CHARS, passages_of
from routebook.matching.ranking import Allowed, Ranked
from routebook.matching.text import is_content, words_of
from routebook.schemas.choices import Part

COVER_NOTE_WORDS = 3  # content words in a note such as "FYI, see below"
QUOTED_PROBABILITY = 0.7  # the most for a task that is judged by what it quotes


def read_task(
    classifier: Classifier, text: str, allowed: Allowed
) -> tuple[Ranked, tuple[Part, ...]]:
    """Return the ranking for the whole task, and its requests if it has more than one."""
    message = message_of(text)
    is_short = len(message) <= 2 * PASSAGE_CHARS
    if is_short and (plain := without_asides(message)) != message:
        ranked = _best_passage(classifier, passages_of(plain), allowed)
        if ranked.is_relevant:
            return _with_parts(classifier, text, plain, ranked, allowed)
    passages = passages_of(message)
    ranked = _best_passage(classifier, passages, allowed)
    if not ranked.is_relevant and "\n" in text:
        # "Please look at this:" leaves it to the log or the thread below to say what is wrong.
        if (with_logs := passages_of(message, with_logs=True)) != passages:
            return _best_passage(classifier, with_logs, allowed), ()
        if sum(map(is_content, words_of(passages[0]))) <= COVER_NOTE_WORDS:
            quoted = _best_passage(classifier, passages_of(text), allowed)
            return quoted.doubted(QUOTED_PROBABILITY), ()
    return _with_parts(classifier, text, message, ranked, allowed) if is_short else (ranked, ())


def _with_parts(
    classifier: Classifier, text: str, message: str, ranked: Ranked, allowed: Allowed
) -> tuple[Ranked, tuple[Part, ...]]:
    if requests := requests_in(classifier, message, ranked, allowed):
        parts = parts_of(text, requests)
        return ranked_together(ranked, parts), parts
    return ranked, ()


def _best_passage(classifier: Classifier, passages: list[str], allowed: Allowed) -> Ranked:
    if len(passages) == 1:
        return classifier.read(passages[0], allowed)
    # The model is spent on the whole, its two ends, and the one sentence that words favour.
    likeliest = max(passages[1:], key=lambda one: classifier.read(one, allowed, by_words=True).best)
    chosen = dict.fromkeys([*passages[:2], passages[-1], likeliest])
    return max((classifier.read(one, allowed) for one in chosen), key=lambda ranked: ranked.best)
