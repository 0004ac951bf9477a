"""Puts an agent's last message together from the pieces in which it came, and makes it readable."""

import re
from itertools import pairwise, takewhile

import msgspec

from routebook.agents.shapes import Json, is_thought, modernise, texts

_AGENT_ROLES = ("agent", "ROLE_AGENT")
# Thai, Lao, Japanese and Chinese put no spaces between words. Their punctuation is not included.
_is_unspaced = re.compile(r"[\u0e01-\u0eff\u3041-\u30ff\u3400-\u9fff]{2}").fullmatch


def replies_in(history: list[Json]) -> list[Json]:
    """Return the agent's entries after the user's last one, without its reasoning."""
    replies = takewhile(lambda entry: entry.get("role") in _AGENT_ROLES, reversed(history))
    return [modernise(entry) for entry in replies if not is_thought(entry)][::-1]


def last_message(messages: list[Json]) -> list[Json]:
    """Return the pieces of the last message: those that share its id, or else a run of tokens."""
    if any(_are_tokens(*pair) for pair in pairwise(messages)):
        return messages
    last_id = messages[-1].get("messageId") if messages else None
    return [m for m in messages if m.get("messageId") == last_id] if last_id else messages[-1:]


def ending_with(messages: list[Json], final: Json) -> list[Json]:
    """Return the pieces of the message in a final status, which is usually whole by itself."""
    if not messages:
        return [final]
    if final == messages[-1]:
        return last_message(messages)
    same_id = final.get("messageId") and final["messageId"] == messages[-1].get("messageId")
    earlier, text = last_message(messages), _text_of(final)
    repeats_them = text.strip().startswith("".join(map(_text_of, earlier)).strip())
    return [*earlier, final] if (same_id or text.startswith(" ")) and not repeats_them else [final]


def joined(pieces: list[Json]) -> Json | None:
    if len(pieces) < 2:
        return pieces[0] if pieces else None
    return pieces[0] | {"parts": [part for piece in pieces for part in piece["parts"]]}


def readable(data: object, indent: str = "") -> str:
    """Write JSON as lines of "key: value". A wrapper around a single value is left out."""
    if type(data) is list and data:
        if any(type(item) in (dict, list) for item in data):
            return f"\n{indent}".join(readable(item, indent) for item in data)
        return ", ".join(map(readable, data))
    if type(data) is dict and len(data) == 1 and not indent:
        (value,) = data.values()
        if type(value) in (str, dict, list):
            return readable(value)
    if type(data) is dict and data:
        inner = indent + "  "
        lines = [
            f"{key}:" + (f"\n{inner}" if type(value) is dict else " ") + readable(value, inner)
            for key, value in data.items()
        ]
        return f"\n{indent}".join(lines)
    return data if type(data) is str else msgspec.json.encode(data).decode()


def _text_of(message: Json) -> str:
    return "".join(texts(message["parts"]))


def _are_tokens(first: Json, second: Json) -> bool:
    """Whether two messages with different ids meet in the middle of a sentence."""
    different = first.get("messageId") != second.get("messageId") or "messageId" not in first
    joint = _text_of(first)[-1:] + _text_of(second)[:1]
    return different and (" " in joint or bool(_is_unspaced(joint)))
