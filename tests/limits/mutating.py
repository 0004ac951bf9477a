"""Makes seeded, slightly wrong copies of valid input. No value in them is an address."""

import copy
import json

ODD_TEXTS = [
    "",
    " ",
    "?",
    "*",
    "a.b",
    "\x00",
    "a\r\nb",
    "\ud800",
    "é",
    "²",
    "-1",
    "9" * 30,
    "x" * 5000,
]
ODD_JSON = [
    *map(json.dumps, ODD_TEXTS),
    *("null", "true", "0", "-1", "1", "0.5", "1e999", "NaN", "[]", "{}", "[null]", '[{}, ""]'),
    *map(str, (2**31, 10**17, 2**63, -(2**63) - 1, 10**30)),
    "9" * 5000,
    "[" * 400 + "]" * 400,
    '{"a":' * 20_000 + "1" + "}" * 20_000,
]
_ODD_BYTES = [b"", *(bytes([each]) for each in b'\x00\xff\n\r",;[{=\\9'), b"\xed\xa0\x80"]
_MARK = "<the odd value>"


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def mutated(document, chance):
    """Return the document as JSON, with one value replaced, left out or repeated."""
    holder, key = chance.choice(list(places_in(document := copy.deepcopy(document))))
    first = json.dumps(holder[key])[0]
    alike = [odd for odd in ODD_JSON if odd[0] == first or (odd + first).lstrip("-").isdigit()]
    if (draw := chance.random()) < 0.1:
        del holder[key]
    elif draw < 0.2 and isinstance(holder, list):
        holder.append(holder[key])
    else:
        holder[key] = _MARK
    odd = chance.choice(alike if alike and draw > 0.5 else ODD_JSON)
    return json.dumps(document, separators=(",", ":")).replace(f'"{_MARK}"', odd).encode()


def damaged(data, chance):
    """Return the bytes with a few of them replaced, or cut short."""
    at = chance.randrange(len(data))
    if chance.random() < 0.1:
        return data[:at]
    odd = chance.choice(_ODD_BYTES) * chance.choice([1, 1, 1, 2, 5000])
    return data[:at] + odd + data[at + chance.randrange(3) :]
