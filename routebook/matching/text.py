"""How a text is read: its words, their stems and fragments, and the gist that a model is shown."""

import re
import unicodedata

from routebook.matching.function_words import FUNCTION_WORDS, VAGUE_WORDS

GIST_WORDS = 32

_HANGUL = "\uac00-\ud7a3"
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\u3400-\u9fff"
_VOWEL_SIGNS = "\u0300-\u036f\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0981-\u0dff"  # not in \w
_ASCII_WORD = re.compile(r"[a-z0-9]+")
_WORD = re.compile(
    rf"([{_UNSPACED}]+)|([{_HANGUL}]+|(?:[^\W_{_HANGUL}{_UNSPACED}]|[{_VOWEL_SIGNS}])+)"
)
_JOINT = re.compile(r"(?<=[a-z])(?=[A-Z])|[_-]+")
_ENGLISH_ENDING = re.compile(r"(?<=...)(?:ings?|ed|ies|es|ly|e|y|(?<!s)s)$")
_KOREAN_PARTICLE = re.compile(r"(?<=.)[은는이가을를에]$")
_PUNCTUATION = '?.!,;:"() '


def words_of(text: str) -> list[str]:
    """The distinct words, in order. A script without spaces gives each pair of characters."""
    if text.isascii():
        return list(dict.fromkeys(_ASCII_WORD.findall(text.lower())))
    words: list[str] = []
    for run, word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
        words += [word] if word else [run[at : at + 2] for at in range(max(1, len(run) - 1))]
    return list(dict.fromkeys(words))


def is_content(word: str) -> bool:
    return word not in FUNCTION_WORDS and not word.isdigit()


def spaced(identifier: str) -> str:
    """`FlowLogs_agent` as `Flow Logs agent`."""
    return _JOINT.sub(" ", identifier)


def stem_of(word: str) -> str:
    """Roughly, what the forms of a word have in common."""
    if _is_syllabic(word):
        return _KOREAN_PARTICLE.sub("", word[:2]) if len(word) == 2 else word[:2]
    return word if word[-1].isdigit() else _ENGLISH_ENDING.sub("", word)[:6]


def is_vague(word: str) -> bool:
    return stem_of(word) in _VAGUE_STEMS


def fragments_of(word: str) -> list[str]:
    """The word and its runs of characters, which let inflections and typing errors match."""
    marked = f" {word} "
    if not is_content(word):
        return [marked]
    sizes = (1, 2, 3) if _is_syllabic(word) else (3, 4, 5)
    runs = (marked[at : at + size] for size in sizes for at in range(len(marked) - size + 1))
    return [run for run in dict.fromkeys([marked, *runs]) if run != " "]


def trimmed(text: str) -> str:
    """Remove closing punctuation, which makes all questions look alike to a model."""
    return " ".join(text.rstrip(_PUNCTUATION).split())


def gist_of(text: str) -> str:
    """Return what a model reads: a short text as it is, a longer one without function words.

    A model's cost grows with every word, and its accuracy hardly does.
    """
    words = trimmed(text).split()
    if len(words) > GIST_WORDS:
        bare = dict.fromkeys(word.strip(_PUNCTUATION) for word in words)
        words = [word for word in bare if _belongs_in_gist(word.lower())][:GIST_WORDS] or words
    return " ".join(words)


def _belongs_in_gist(word: str) -> bool:
    head, _, tail = word.replace("\u2019", "'").partition("'")
    return head not in FUNCTION_WORDS or tail == "t" or head in ("not", "no")


def _is_syllabic(word: str) -> bool:
    """Whether each character is a syllable or more, as in Korean, Chinese and Japanese."""
    return "\u3041" <= word[0] <= "\ud7a3"


_VAGUE_STEMS = frozenset(map(stem_of, VAGUE_WORDS))
