"""Puts a mistake in `routebook.toml` into words: the key, its value, and the mend."""

import json
import re
from collections.abc import Mapping

from pydantic_core import ErrorDetails

from routebook.schemas.config_values import SECRET_WORD
from routebook.schemas.subjects import is_plain

MENDS = {
    "tuple_type": 'use a list, such as ["one", "two"]',
    "string_type": "use text in quotes",
    "bool_type": "use true or false",
    "dict_type": "use a table, such as { name = ... }",
    "model_type": "use a table, such as { key = ... }",
}


def in_words(mistake: ErrorDetails) -> str:
    kind, place, context = mistake["type"], mistake["loc"], mistake.get("ctx", {})
    if kind == "table":
        unknown = [] if context["key"] is None else [context["key"]]
        return f"{key_at(*place, *unknown)} {context['mend']}"
    if kind == "missing":
        return f'{key_at(*place)} is missing; add {place[-1]} = "..."'
    if kind == "too_long":
        return f"{key_at(*place)} has more than the limit of {context['max_length']:,} entries"
    mend = context.get("error") or MENDS.get(kind, mistake["msg"])
    if place[-1] == "[key]":
        return f"{key_at(*place[:-1])} is not a usable name; {mend}"
    if place in (("agents",), ("routes",)) or (kind == "model_type" and len(place) == 2):
        example = ' with url = "..."' if place[0] == "agents" else ""
        mend = f"write a table for each, such as [{place[0]}.my-name]{example}"
    # A secret is most often pasted where its name belongs, or into an address.
    value = mistake["input"]
    if any(SECRET_WORD.search(str(key)) for key in place[2:]) or re.search("[@?]", str(value)):
        return f"{key_at(*place)} cannot be used; {mend}"
    return f"{key_at(*place)} is {shown(value)}; {mend}"


def key_at(*place: object) -> str:
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step if is_plain(str(step)) else shown(step)}"
        for step in place
    )
    return "".join(steps).removeprefix(".")


def shown(value: object) -> str:
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "a table"
    text = json.dumps(value, default=str, ensure_ascii=not str(value).isprintable())
    return text if len(text) <= 80 else f"{text[:77]}..."
