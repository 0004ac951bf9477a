"""Replaces our secrets in what an agent says, however the agent has escaped or encoded them."""

import base64
import html
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from html.entities import html5
from itertools import groupby
from typing import Any
from urllib.parse import quote, quote_plus

PLACEHOLDER = "[secret]"
_SHORTEST = 4  # a shorter value would match ordinary words
_SHORTEST_IN_ANSWERS = 8  # a shorter one, such as a tenant's name, may belong in the answer
_SHORTEST_START = 3  # ordinary text often ends like a secret's first one or two characters
_BACKSLASHES = 16  # four rounds of escaping
_FILE_KEYS = ("raw", "bytes", "fileWithBytes")
_WHOLLY_ESCAPED = ("{:02x}", "%{:02x}", "\\x{:02x}", "\\u{:04x}", "&#x{:x};", "&#{};")


class Secret:
    """One secret, and every spelling of it."""

    def __init__(self, value: str) -> None:
        self.value = value
        self._encodings = sorted(set(_encodings(value)), key=len, reverse=True)
        # Escaping leaves letters and digits alone, so a text without this run needs no search.
        self._run = max(re.findall(r"[A-Za-z0-9]+", value), key=len, default="")
        self._escaped = re.compile("".join(_patterns(value)))
        self._spellings = {value, *self._encodings, *_escapes(value)}
        self.longest_spelling = max(map(len, self._spellings))

    def starts_at_end_of(self, text: str) -> bool:
        """Whether the text ends with the first few, or more, characters of the secret."""
        for spelling in self._spellings:
            at = -1
            while (at := text.find(spelling[:_SHORTEST_START], at + 1)) >= 0:
                if spelling.startswith(text[at:]):
                    return True
        return False

    def remove_from(self, text: str) -> str:
        if len(text) < len(self.value):
            return text
        if self._run in text:
            text = self._escaped.sub(PLACEHOLDER, text)
        for encoding in self._encodings:
            text = text.replace(encoding, PLACEHOLDER)
        return text

    def blank_in_file(self, content: str) -> str:
        """Overwrite the secret in a file's base64, which stays valid and keeps its length."""
        for encoding in _base64(self.value):
            content = content.replace(encoding, "A" * len(encoding))
        return content


class Redactor:
    def __init__(self) -> None:
        self._secrets: list[Secret] = []
        self._long: list[Secret] = []

    def learn(self, values: Iterable[str]) -> None:
        """Add the secrets now in use. Recent ones are kept, as calls in flight still carry them."""
        fresh = {part for value in values for part in _secret_parts(value)}
        known = {secret.value: secret for secret in self._secrets}
        kept = [*fresh, *[value for value in known if value not in fresh][: 2 * len(fresh)]]
        self._secrets = [known.get(v) or Secret(v) for v in kept if len(v) >= _SHORTEST]
        self._long = [s for s in self._secrets if len(s.value) >= _SHORTEST_IN_ANSWERS]

    def redact(self, text: str) -> str:
        """Redact an error's text."""
        return _without(self._secrets, text)

    def redact_answer(self, value: Any) -> Any:
        """Redact every string and key of a JSON value."""
        if not self._long:
            return value
        if type(value) is str:
            return _without(self._long, value)
        if type(value) is list:
            return [self.redact_answer(item) for item in value]
        if type(value) is dict:
            return {_without(self._long, k): self._redact_field(k, v) for k, v in value.items()}
        return value

    @property
    def redacts_answers(self) -> bool:
        return bool(self._long)

    @property
    def longest_spelling(self) -> int:
        return max((secret.longest_spelling for secret in self._long), default=1)

    def may_end_inside_a_secret(self, text: str) -> bool:
        return any(secret.starts_at_end_of(text) for secret in self._long)

    def _redact_field(self, key: str, value: Any) -> Any:
        if key in _FILE_KEYS and type(value) is str:
            for secret in self._long:
                value = secret.blank_in_file(value)
        if key == "parts" and type(value) is list and len(value) > 1:
            self.redact_across(value)
        return self.redact_answer(value)

    def redact_across(self, parts: list[Any]) -> None:
        """Redact a secret that spans text parts, in place. Their text moves into the first."""
        for is_text, group in groupby(parts, _is_text):
            if is_text and len(run := list(group)) > 1:
                whole = "".join(part["text"] for part in run)
                if (redacted := _without(self._long, whole)) != whole:
                    for part in run:
                        part["text"] = ""
                    run[0]["text"] = redacted


def _is_text(part: Any) -> bool:
    return type(part) is dict and type(part.get("text")) is str


def _without(secrets: list[Secret], text: str) -> str:
    # The longest first, in case one secret contains another.
    for secret in sorted(secrets, key=lambda s: -len(s.value)) if len(secrets) > 1 else secrets:
        text = secret.remove_from(text)
    return text


def _secret_parts(header_value: str) -> Iterator[str]:
    """Find the secret in a value such as "Bearer abc", and the password in "Basic dTpw"."""
    scheme, _, credentials = header_value.partition(" ")
    yield header_value.split()[-1]
    if credentials and scheme.lower() not in ("basic", "bearer", "token"):
        yield header_value
    if scheme.lower() == "basic":
        with suppress(ValueError):
            yield base64.b64decode(credentials).decode().partition(":")[2]


def _encodings(value: str) -> Iterator[str]:
    for form in _WHOLLY_ESCAPED:
        for case in (form, form.replace("x}", "X}")):
            yield "".join(case.format(ord(character)) for character in value)
    yield base64.b64encode(value.encode()).decode()
    yield from _base64(value)


def _escapes(value: str) -> set[str]:
    """Escape the value once and twice, in the usual ways.

    These can be recognised from their start alone; `_patterns` matches only a whole secret.
    """
    escapes: list[Callable[[str], str]] = [
        str,
        lambda text: json.dumps(text)[1:-1],
        lambda text: text.replace("/", "\\/"),
        lambda text: "".join(c if c.isalnum() else f"\\u{ord(c):04X}" for c in text),
        lambda text: repr(text)[1:-1],
        quote,
        quote_plus,
        html.escape,
    ]
    return {second(first(value)) for first in escapes for second in escapes}


def _base64(value: str) -> Iterator[str]:
    """List the base64 digits that depend on the secret alone, at each of three offsets."""
    data = value.encode()
    for offset in range(3):
        first, last = -(-offset * 8 // 6), (offset + len(data)) * 8 // 6
        digits = base64.b64encode(bytes(offset) + data).decode()[first:last]
        if len(digits) >= _SHORTEST_IN_ANSWERS:
            yield digits
            yield digits.replace("+", "-").replace("/", "_")


def _patterns(value: str) -> Iterator[str]:
    """Make a pattern for each run of a character, as JSON, Python, URLs or HTML escape it."""
    for character, run in groupby(value):
        count, code = len(list(run)), ord(character)
        if character.isalnum():
            yield character * count
            continue
        names = [re.escape(name) for name, meaning in html5.items() if meaning == character]
        entity = "|".join([f"#0*{code};", f"#x0*{code:x};", *sorted(names, reverse=True)])
        in_url, in_html = f"%(?:25){{0,3}}{code:02x}", f"&(?:amp;){{0,3}}(?:{entity})"
        coded = rf"(?i:{in_url}|{in_html}|(?<=\\)(?:u00|x){code:02x})"
        if character == "\\":
            coded = rf"(?:\\{{0,{_BACKSLASHES}}}{coded})"
            yield rf"(?:{coded}{{{count},{2 * count}}}|\\{{{count},{count * _BACKSLASHES}}})"
        else:
            plain = "[ +]" if character == " " else re.escape(character)
            yield rf"(?:(?:\\|%5[Cc]){{0,{_BACKSLASHES}}}(?:{coded}|{plain})){{{count}}}"
