"""JSON of any shape from users and agents: its numbers stay exact, and its depth is bounded."""

from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec


def float_if_exact(number: str, otherwise: Callable[[str], object] = msgspec.Raw) -> object:
    """A JSON number as a float, unless that would change its value."""
    value = float(number)
    shortest = repr(value)
    try:
        if shortest == number or Decimal(shortest) == Decimal(number):
            return value
        return otherwise(number)
    except InvalidOperation:  # an exponent too large even for a Decimal
        return msgspec.Raw(number)


def float_or_decimal(number: str) -> object:
    """Parse a JSON number as a float if that is exact, and otherwise as a Decimal."""
    return float_if_exact(number, otherwise=Decimal)


decode_exactly = msgspec.json.Decoder(float_hook=float_if_exact).decode
encode_exactly = msgspec.json.Encoder(decimal_format="number").encode


def is_nested_beyond(value: object, most_levels: int) -> bool:
    """Whether decoded JSON has more than `most_levels` levels of lists and objects."""
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(most_levels):
        if not level:
            break
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) is dict or type(inner) is list
        ]
    return bool(level)
