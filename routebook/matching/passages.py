"""Finds where a long task may state its request, in time that does not grow with its length."""

import re
from collections import Counter

from routebook.matching.emails import message_of

PASSAGE_CHARS = 400
END_CHARS = 3_000  # read at each end of a task
END_SENTENCES = 6

_SENTENCE_END = re.compile(r"[\r\n]+|(?<=[.?!]) +|(?<=[\u3002\uff1f\uff01])")
_MACHINE_TOKEN = re.compile(r"[0-9=/\\{}\[\]<>|_]|\w[.:]\w")
_LOG_LINE = re.compile(r"\W*(?:\d+[-/:.]\d+[-/:.]\d|(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR)\b)")
_NUMBER = re.compile(r"\d+")


def passages_of(text: str, *, with_logs: bool = False) -> list[str]:
    """Return the text's prose and, if that is long, each of its first and last sentences."""
    if len(text) <= PASSAGE_CHARS and "\n" not in text:
        return [text]
    text = text.strip()
    if len(text) > 2 * END_CHARS:
        sentences = _sentences(text[:END_CHARS], text[-END_CHARS:])
    else:
        sentences = _sentences(text)
    prose = [] if with_logs else _without_machine_output(sentences)
    prose = prose or list(dict.fromkeys(sentences))
    whole = " ".join(prose)
    if len(whole) <= PASSAGE_CHARS:
        return [whole]
    ends = prose[:END_SENTENCES] + prose[END_SENTENCES:][-END_SENTENCES:]
    return list(dict.fromkeys([whole[: 3 * PASSAGE_CHARS], *ends]))


def passage_of(text: str) -> str:
    """Return the one passage that stands for an example."""
    return passages_of(message_of(text))[0]


def sentences_of(text: str) -> list[str]:
    return [part for part in map(str.strip, _SENTENCE_END.split(text)) if part]


def _sentences(*pieces: str) -> list[str]:
    """Return the pieces' sentences. Of an overlong sentence, only the two ends are kept."""
    half = PASSAGE_CHARS // 4
    found: list[str] = []
    for piece in pieces:
        parts = sentences_of(piece)
        # A piece that was cut from a longer text has a broken sentence at its inner end.
        if len(pieces) > 1 and len(parts) > 1:
            parts.pop(0 if found else -1)
        for part in parts:
            found += [part] if len(part) <= PASSAGE_CHARS else [part[:half], part[-half:]]
    return found


def _without_machine_output(sentences: list[str]) -> list[str]:
    """Drops what repeats but for its numbers, starts like a log line, or is mostly symbols."""
    distinct = list(dict.fromkeys(sentences))
    shapes = Counter(_NUMBER.sub("", sentence) for sentence in sentences)

    def is_prose(sentence: str) -> bool:
        if shapes[_NUMBER.sub("", sentence)] > 2 or _LOG_LINE.match(sentence):
            return False
        tokens = sentence.split()
        return 2 * sum(bool(_MACHINE_TOKEN.search(token)) for token in tokens) < len(tokens)

    return list(filter(is_prose, distinct))
