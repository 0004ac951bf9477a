"""Reads an A2A agent card, in the shape of version 0.2, 0.3 or 1.0."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from routebook.schemas import limits
from routebook.schemas.agents import Card, Interface, Skill
from routebook.schemas.errors import RoutebookError

_BINDINGS: dict[str, Literal["JSONRPC", "HTTP+JSON"]] = {
    "JSONRPC": "JSONRPC",
    "HTTPJSON": "HTTP+JSON",
    "REST": "HTTP+JSON",
}
_MAX_INTERFACES = 8
_TOO_LARGE = f"the card is over {limits.CARD_BYTES // limits.KIB} KiB; shorten it"


class CardProblem(RoutebookError):
    """A card cannot be had. `down` says that the agent is not there to be asked."""

    def __init__(self, message: str, *, down: bool = False) -> None:
        super().__init__(message)
        self.down = down


def read_card_file(path: str | Path) -> Card:
    try:
        with Path(path).open("rb") as file:
            return parse_card(file.read(limits.CARD_BYTES + 1))
    except OSError as error:
        raise CardProblem(f"the card {path} cannot be read: {error.strerror}") from None
    except CardProblem as problem:
        raise CardProblem(f"{path}: {problem}") from None


def parse_card(document: object) -> Card:
    """Takes JSON text or its decoded value. A field of the wrong type counts as absent."""
    if isinstance(document, bytes | str):
        document = _decode(document)
    if not isinstance(document, dict) or not {"name", "description", "skills"} & document.keys():
        raise CardProblem("this is not an agent card; that is a JSON object with a name and skills")
    capabilities = document.get("capabilities")
    card = Card(
        name=_text(document.get("name")),
        description=_text(document.get("description")),
        skills=tuple(_skills(document.get("skills"))),
        interfaces=_interfaces(document),
        streaming=isinstance(capabilities, dict) and capabilities.get("streaming") is True,
    )
    # As the log will hold it, which can be several times as long as the agent wrote it.
    if len(logged := msgspec.json.encode(card)) > limits.CARD_BYTES:
        raise CardProblem(_TOO_LARGE)
    try:
        return msgspec.json.decode(logged, type=Card)
    except msgspec.ValidationError as error:
        raise CardProblem(f"a value in the card is too long ({error}); shorten it") from None


def _decode(text: bytes | str) -> object:
    if len(text) > limits.CARD_BYTES:
        raise CardProblem(_TOO_LARGE)
    try:
        return json.loads(text)
    except ValueError as error:
        raise CardProblem(f"the card is not JSON ({error})") from None
    except RecursionError:
        raise CardProblem("the card is nested too deeply to read") from None


def _text(value: object) -> str:
    # JSON can spell half a surrogate pair, which the log's UTF-8 cannot.
    return value.encode(errors="replace").decode().strip() if isinstance(value, str) else ""


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _texts(value: object) -> tuple[str, ...]:
    return tuple(filter(None, map(_text, _listed(value))))


def _skills(listed: object) -> Iterator[Skill]:
    for entry in _listed(listed):
        fields = entry if isinstance(entry, dict) else {"id": entry}
        name = _text(fields.get("name"))
        if skill_id := _text(fields.get("id")) or name:
            yield Skill(
                skill_id,
                name,
                _text(fields.get("description")),
                _texts(fields.get("tags")),
                _texts(fields.get("examples")),
            )


def _interfaces(card: dict[str, Any]) -> tuple[Interface, ...]:
    """In the card's order of preference. A card for both versions has both shapes."""
    main = {"url": card.get("url"), "transport": card.get("preferredTransport")}
    current = _listed(card.get("supportedInterfaces") or card.get("supported_interfaces"))
    older = [main, *_listed(card.get("additionalInterfaces"))]
    older_version = _text(card.get("protocolVersion")) or "0.3"
    usable: dict[Interface, None] = {}
    unusable: set[str] = set()
    for entries, default_version in ((current, "1.0"), (older, older_version)):
        for entry in entries:
            if not isinstance(entry, dict) or not (url := _text(entry.get("url"))):
                continue
            named = _text(entry.get("protocolBinding") or entry.get("transport")) or "JSONRPC"
            if not (binding := _BINDINGS.get(re.sub(r"[^A-Z]", "", named.upper()))):
                unusable.add(named[:40])
                continue
            old = (_text(entry.get("protocolVersion")) or default_version).lstrip("v")[:1] == "0"
            url = re.sub(r"(?<=//)[^/]*@", "", url, count=1)  # a password must not reach the log
            tenant = _text(entry.get("tenant"))
            usable[Interface(url, binding, "0.3" if old else "1.0", tenant)] = None
    if unusable and not usable:
        raise CardProblem(
            f"the card offers only {', '.join(sorted(unusable)[:_MAX_INTERFACES])}; "
            "turn on the agent's JSON-RPC or HTTP+JSON interface"
        )
    return tuple(usable)[:_MAX_INTERFACES]
