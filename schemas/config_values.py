"""The types of configured values.

Each has a `Notation`, which says how people write it in a file, and may have a `Meta`, whose range
is checked wherever a request or a log is decoded.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlsplit

from msgspec import Meta, Struct

from routebook.schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, parse_duration
from routebook.schemas.errors import InvalidInput
from routebook.schemas.limits import LABEL_CHARS, LONGEST_MS, NAME_CHARS, URL_CHARS
from routebook.schemas.subjects import is_subject_name

ONE = 10_000  # scores are integers, in which this stands for 1.0
MS_IN = {"d": DAY_MS, "h": HOUR_MS, "m": MINUTE_MS, "s": SECOND_MS, "ms": 1}
BYTES_IN = {
    **{f"{prefix}iB": 1024 ** (4 - power) for power, prefix in enumerate("TGMK")},
    **{f"{prefix}B": 1000 ** (4 - power) for power, prefix in enumerate("TGMK")},
    "B": 1,
}
SECRET_WORD = re.compile("token|secret|passw|key|^sig|^code$|auth|headers", re.IGNORECASE)


class Notation(Struct, frozen=True):
    """Converts a value as people write it to the value that the log holds, and back.

    `read` raises a `ValueError` that says only how to fix the value. The loader adds the file, the
    key and the value.
    """

    read: Callable[..., Any]
    write: Callable[[Any], Any] = lambda value: value
    needs_folder: bool = False  # `read` also gets the folder of the file


class Key(Struct, frozen=True):
    """The key of a field in the file, where that is not the field's name without `_ms`."""

    name: str | None


NOT_IN_FILE = Key(None)
INLINE = Key("")  # the struct's keys stand directly in the table that holds it


def duration_ms(value: object) -> int:
    if isinstance(value, str):
        with suppress(InvalidInput):
            value = parse_duration(value)
    ms = round(value / timedelta(milliseconds=1)) if isinstance(value, timedelta) else 0
    if not 0 < ms <= LONGEST_MS:
        raise ValueError('use a duration from 1 ms to 100 years, such as "30s", "1h30m" or "7d"')
    return ms


def duration_text(ms: int) -> str:
    text = ""
    for unit, size in MS_IN.items():
        count, ms = divmod(ms, size)
        text += f"{count}{unit}" if count else ""
    return text


def _wait_ms(value: object) -> int:
    return 0 if str(value) in ("0", "0s", "0ms") else duration_ms(value)


def _retention_ms(value: object) -> int | None:
    return None if str(value).lower() == "keep" else duration_ms(value)


def _size_bytes(value: object) -> int:
    units = {unit.lower(): size for unit, size in BYTES_IN.items()}
    amount = re.fullmatch(r"(\d{1,20}(?:\.\d{1,9})?) *([a-z]*)", str(value).strip().lower())
    size = int(Decimal(amount[1]) * units.get(amount[2] or "b", 0)) if amount else 0
    if not 0 < size < 2**63:
        raise ValueError('use a size such as "500MB" or "10GiB"')
    return size


def _size_text(size: int) -> str:
    unit = max((unit for unit in BYTES_IN if size % BYTES_IN[unit] == 0), key=BYTES_IN.__getitem__)
    return f"{size // BYTES_IN[unit]}{unit}"


def _scaled(most: int) -> Notation:
    def read(value: float) -> int:
        if type(value) not in (int, float) or not 0 <= value <= most:
            raise ValueError(f"use a number from 0 to {most}")
        return round(value * ONE)

    return Notation(read, lambda scaled: scaled / ONE)


def _text_that(is_right: Callable[[str], object], fix: str) -> Notation:
    def read(value: object) -> str:
        if not isinstance(value, str) or not is_right(value.strip()):
            raise ValueError(fix)
        return value.strip()

    return Notation(read)


def _label(most_chars: int) -> Notation:
    return _text_that(
        lambda text: 0 < len(text) <= most_chars and text.isprintable(),
        f"use one line of text in quotes, of 1 to {most_chars} characters",
    )


def _is_key_like(text: str) -> bool:
    """Whether the text looks like a pasted secret, such as ghp_4fT9..., and not like a name."""
    return any(
        len(word) >= 24 and re.search("[a-z]", word) and len(re.findall("[0-9]+", word)) > 2
        for word in text.split("_")
    )


def _url(value: object) -> str:
    url = value.strip() if isinstance(value, str) else ""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or " " in url or not url.isprintable():
        raise ValueError('use an address such as "http://localhost:9002"')
    if len(url) > URL_CHARS:
        raise ValueError(f"use an address of at most {URL_CHARS:,} characters")
    if "@" in parts.netloc or any(SECRET_WORD.search(key) for key, _ in parse_qsl(parts.query)):
        raise ValueError(
            "take the credentials out, since the log would keep them for good; "
            "an agent's are named with token_env, token_file or headers_env"
        )
    return url


def _path(value: object, folder: Path) -> str:
    if not isinstance(value, str | Path) or not str(value).isprintable() or value == "":
        raise ValueError("use a file's path in quotes")
    try:
        # Links stay as written: rotating a mounted secret repoints its link.
        return str(folder / Path(value).expanduser())
    except RuntimeError:
        raise ValueError("no user has that home folder; write the path in full") from None


def _model(value: object, folder: Path) -> str:
    if not isinstance(value, str | Path) or not (name := str(value).strip()):
        raise ValueError('use "none", a model\'s name on the hub, or a folder')
    if name.lower() in ("none", "default"):
        return name.lower()
    path = _path(name, folder)
    return path if name[0] in "./~" or Path(path).is_dir() else name


Duration = Annotated[int, Meta(ge=1, le=LONGEST_MS), Notation(duration_ms, duration_text)]
Wait = Annotated[
    int, Meta(ge=0, le=LONGEST_MS), Notation(_wait_ms, lambda ms: duration_text(ms) or "0s")
]
Retention = Annotated[int, Meta(ge=1, le=LONGEST_MS), Notation(_retention_ms, duration_text)]
Size = Annotated[int, Meta(ge=1, le=2**63 - 1), Notation(_size_bytes, _size_text)]
Fraction = Annotated[int, Meta(ge=0, le=ONE), _scaled(1)]
Weight = Annotated[int, Meta(ge=0, le=1000 * ONE), _scaled(1000)]
Url = Annotated[str, Meta(max_length=URL_CHARS), Notation(_url)]
File = Annotated[str, Notation(_path, needs_folder=True)]
Model = Annotated[str, Notation(_model, needs_folder=True)]
Name = Annotated[str, _label(NAME_CHARS)]
Label = Annotated[str, Meta(max_length=LABEL_CHARS), _label(LABEL_CHARS)]
SubjectName = Annotated[
    str,
    Meta(pattern=r"^[A-Za-z0-9_-]+\Z", max_length=NAME_CHARS),
    _text_that(
        is_subject_name,
        f"use up to {NAME_CHARS} ASCII letters, digits, - and _, since it is part of a subject",
    ),
]
Variable = Annotated[
    str,
    _text_that(
        lambda text: re.fullmatch(r"[A-Za-z_]\w*", text, re.ASCII) and not _is_key_like(text),
        'use the name of an environment variable, such as "BILLING_TOKEN", and not its value',
    ),
]
Header = Annotated[
    str,
    _text_that(re.compile(r"[\w.-]+", re.ASCII).fullmatch, 'use a header such as "X-API-Key"'),
]
