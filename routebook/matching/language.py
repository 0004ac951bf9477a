"""Tells whether a sentence model can read a text, from the model's vocabulary."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

MIN_SCRIPT_PIECES = 200  # a vocabulary with fewer can only spell a script out, letter by letter
MIN_UNKNOWN_SHARE = 0.2  # of a text's words; with fewer, its language is not looked up
MIN_EVIDENCE = 10  # the log odds against English that names and typing errors do not reach

_LETTERS = re.compile(r"[^\W\d_]+")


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
            # In a script without spaces, a run of letters is several words.
            foreign = sum(max(1, len(word) // 3) for word in words if not self._knows(word[-1]))
            words = [word for word in words if self._knows(word[-1])]
            if foreign and 2 * foreign >= len(words):
                return False
        if self._english is None:
            return True
        words = [word for word in words if len(word) > 2]
        unknown = sum(word not in self._english for word in words)
        return not unknown or unknown < MIN_UNKNOWN_SHARE * len(words) or _may_be_english(text)

    def legible(self, text: str) -> str:
        """Return the text without the letters of scripts that the model does not know."""
        if text.isascii():
            return text
        return "".join(
            one if (self._knows(one) if one.isalpha() else one.isprintable()) else " "
            for one in unicodedata.normalize("NFKC", text)
        )

    def _knows(self, letter: str) -> bool:
        return _script(letter) in self._scripts


def _may_be_english(text: str) -> bool:
    import py3langid  # type: ignore[import-untyped]

    log_odds = dict(py3langid.rank(" ".join(_LETTERS.findall(text.lower()))))
    # Nigerian Pidgin shares most of its words with English, and is often guessed for it.
    return bool(max(log_odds.values()) - max(log_odds["en"], log_odds["pcm"]) <= MIN_EVIDENCE)


@lru_cache(1 << 14)
def _script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]
