"""Carries free JSON past a2a-sdk, whose protobuf types turn every number into a float.

Each `data` and `metadata` value is swapped for a ticket before the SDK sees it, and swapped back
afterwards. That also spares large and deep values the SDK's slow, depth-limited conversion.
"""

import itertools
import re
import secrets
from typing import Any

from routebook.agents.shapes import Json, objects
from routebook.schemas.free_json import encode_exactly

_MARK = secrets.token_hex(16)  # unguessable, so that nobody's text can pass for a ticket
_TICKET = re.compile(f'"{_MARK}": ?"([0-9]+)"|"{_MARK}([0-9]+)"')


class JsonPassthrough:
    """Holds the values of one request and its response."""

    def __init__(self) -> None:
        self._held: dict[str, Any] = {}
        self._numbers = map(str, itertools.count())

    def check_in(self, holder: Json) -> Json:
        """A copy of a message, an artifact or a part, with tickets for its free values."""
        copy = dict(holder)
        if holder.get("data") is not None:
            copy["data"] = self._ticket(holder["data"])
        if type(holder.get("metadata")) is dict:
            copy["metadata"] = self._ticket(holder["metadata"])
        if type(parts := holder.get("parts")) is list:
            copy["parts"] = [self._check_in_part(part) for part in parts]
        return copy

    def claim(self, holder: Json) -> Json:
        """Undoes `check_in`, in place."""
        for each in (holder, *objects(holder.get("parts"))):
            for name in ("data", "metadata"):
                if ticket := each.get(name):
                    number = ticket[_MARK] if type(ticket) is dict else ticket.removeprefix(_MARK)
                    each[name] = self._held.pop(number)
        return holder

    def redeem(self, document: str) -> str:
        """Puts the values into the JSON text that the SDK has written."""

        def value(ticket: re.Match[str]) -> str:
            text = encode_exactly(self._held.pop(ticket[1] or ticket[2], {})).decode()
            return text[1:-1] if ticket[1] else text

        return _TICKET.sub(value, document)

    def _check_in_part(self, part: object) -> object:
        if type(part) is not dict:
            return part
        return self.check_in({name: value for name, value in part.items() if name != "parts"})

    def _ticket(self, value: object) -> object:
        """An object's ticket stands for its members, since 0.3 may add one of its own to them."""
        if value == {}:
            return value
        self._held[number := next(self._numbers)] = value
        return {_MARK: number} if type(value) is dict else _MARK + number
