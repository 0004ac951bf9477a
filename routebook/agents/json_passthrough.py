"""Carries free JSON past a2a-sdk, whose protobuf types turn every number into a float.

Each `data` and `metadata` value is swapped for a placeholder before the SDK sees it, and swapped
back afterwards. That also spares large and deep values the SDK's slow, depth-limited conversion.
"""

import itertools
import re
import secrets
from typing import Any

from routebook.agents.shapes import Json, objects
from routebook.schemas.free_json import encode_exactly

_PREFIX = secrets.token_hex(16)  # unguessable, so that nobody's text can pass for a placeholder
_PLACEHOLDER = re.compile(f'"{_PREFIX}": ?"([0-9]+)"|"{_PREFIX}([0-9]+)"')


class JsonPassthrough:
    """Holds the values of one request and its response."""

    def __init__(self) -> None:
        self._held: dict[str, Any] = {}
        self._numbers = map(str, itertools.count())

    def hide(self, holder: Json) -> Json:
        """Return a copy of a message, an artifact or a part, with placeholders for its values."""
        copy = dict(holder)
        if holder.get("data") is not None:
            copy["data"] = self._placeholder(holder["data"])
        if type(holder.get("metadata")) is dict:
            copy["metadata"] = self._placeholder(holder["metadata"])
        if type(parts := holder.get("parts")) is list:
            copy["parts"] = [self._hide_in_part(part) for part in parts]
        return copy

    def restore(self, holder: Json) -> Json:
        """Undo `hide`, in place."""
        for each in (holder, *objects(holder.get("parts"))):
            for name in ("data", "metadata"):
                if found := each.get(name):
                    number = found[_PREFIX] if type(found) is dict else found.removeprefix(_PREFIX)
                    each[name] = self._held.pop(number)
        return holder

    def restore_in_text(self, document: str) -> str:
        """Put the values into the JSON text that the SDK has written."""

        def value(found: re.Match[str]) -> str:
            text = encode_exactly(self._held.pop(found[1] or found[2], {})).decode()
            return text[1:-1] if found[1] else text

        return _PLACEHOLDER.sub(value, document)

    def _hide_in_part(self, part: object) -> object:
        if type(part) is not dict:
            return part
        return self.hide({name: value for name, value in part.items() if name != "parts"})

    def _placeholder(self, value: object) -> object:
        """Hold a value and return its placeholder.

        An object's placeholder stands for its members only, since A2A 0.3 may add a member.
        """
        if value == {}:
            return value
        self._held[number := next(self._numbers)] = value
        return {_PREFIX: number} if type(value) is dict else _PREFIX + number
