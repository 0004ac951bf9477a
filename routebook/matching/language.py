"""Tells whether a sentence model can read a text, from the model's vocabulary."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

MIN_SCRIPT_PIECES = 200  # a vocabulary with fewer can only spell a script out, letter by letter
MIN_UNKNOWN_SHARE = 0.2  # of a text's words; with fewer, its language is not looked up
LIKELY, CERTAIN = 10, 20  # log odds against English; names and typing errors seldom reach either
MIN_WORDS, MIN_LETTERS = 3, 3  # to be certain of a language, or of an unknown script

_LETTERS = re.compile(r"[^\W\d_]+")
_QUOTED_OR_CODE = re.compile(r'"[^"]*"|`[^`]*`|(?<![!-~])[!-~]*(?:[_=/\\@(\[{<]|[0-9.][a-z])[!-~]*')
# Nigerian Pidgin shares most of its words with English. Latin is mostly filler, and "zxx" is code.
_LIKE_ENGLISH = ("en", "pcm", "la", "zxx")


class Vocabulary:
    def __init__(self, pieces: Iterable[str]) -> None:
        pieces = list(pieces)
        scripts = Counter(_script(one[-1]) for one in pieces if len(one.lstrip("#\u2581")) > 1)
        self._scripts = {script for script, count in scripts.items() if count >= MIN_SCRIPT_PIECES}
        english_only = sum(map(str.isascii, pieces)) > 0.9 * len(pieces)
        self._english = frozenset(pieces) if english_only else None

    def covers(self, text: str) -> bool:
        """Whether most words are in a known script and, for an English model, in English."""
        words = _LETTERS.findall(text.lower())
        if not text.isascii():
            words, foreign = self._by_script(words)
            if foreign and 2 * foreign >= len(words):
                return False
        if self._english is None:
            return True
        words = [word for word in words if len(word) > 2]
        unknown = sum(word not in self._english for word in words)
        if not unknown or unknown < MIN_UNKNOWN_SHARE * len(words):
            return True
        return _odds_against_english(_LETTERS.findall(text)) <= LIKELY

    def is_foreign(self, text: str) -> bool:
        """Whether the text is certainly in another language, even without its names and code."""
        if self.covers(text):
            return False
        words = _without_names(_LETTERS.findall(_QUOTED_OR_CODE.sub(" ", text)))
        known, foreign = self._by_script(words)
        if foreign:
            return foreign > len(known) and sum(map(len, words)) >= MIN_LETTERS
        return len(words) >= MIN_WORDS and _odds_against_english(words) > CERTAIN

    def legible(self, text: str) -> str:
        """Return the text without the letters of scripts that the model does not know."""
        if text.isascii():
            return text
        return "".join(
            one if (self._knows(one) if one.isalpha() else one.isprintable()) else " "
            for one in unicodedata.normalize("NFKC", text)
        )

    def _by_script(self, words: list[str]) -> tuple[list[str], int]:
        """Return the words in known scripts, and the number of the others."""
        # In a script without spaces, a run of letters is several words.
        foreign = sum(max(1, len(word) // 3) for word in words if not self._knows(word[-1]))
        return [word for word in words if self._knows(word[-1])], foreign

    def _knows(self, letter: str) -> bool:
        return _script(letter) in self._scripts


def _without_names(words: list[str]) -> list[str]:
    """Drop each capitalized word, except a first one that stands alone."""
    kept = [word for word in words if not word.istitle()]
    return [words[0], *kept] if len(words) > 1 and words[0].istitle() > words[1].istitle() else kept


def _odds_against_english(words: list[str]) -> float:
    import py3langid  # type: ignore[import-untyped]

    log_odds = dict(py3langid.rank(" ".join(words).lower()))
    return float(max(log_odds.values()) - max(log_odds[each] for each in _LIKE_ENGLISH))


@lru_cache(1 << 14)
def _script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]
