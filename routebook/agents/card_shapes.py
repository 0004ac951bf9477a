"""Reads an A2A agent card, in the shape of version 0.2, 0.3 or 1.0."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeGuard

import msgspec

from routebook.agents.errors import CardProblem
from routebook.agents.shapes import objects
from routebook.schemas import limits
from routebook.schemas.agents import Card, Interface, Skill
from routebook.schemas.free_json import is_nested_beyond

_BINDINGS: dict[str, Literal["JSONRPC", "HTTP+JSON"]] = {
    "JSONRPC": "JSONRPC",
    "HTTPJSON": "HTTP+JSON",
    "REST": "HTTP+JSON",
}
_BARE_MODES = {"file": "*/*", "*": "*/*", "data": "application/json", "json": "application/json"}
_MAX_INTERFACES = 8
_TOO_DEEP = "the card is nested too deeply to read"
_TOO_LARGE = f"the card is over {limits.CARD_BYTES // limits.KIB} KiB; shorten it"


def read_card_file(path: str | Path) -> Card:
    try:
        with Path(path).open("rb") as file:
            return parse_card(file.read(limits.CARD_BYTES + 1))
    except OSError as error:
        raise CardProblem(f"the card {path} cannot be read: {error.strerror}") from None
    except CardProblem as problem:
        raise CardProblem(f"{path}: {problem}") from None


def parse_card(document: object) -> Card:
    """Parse a card from JSON text or its decoded value. A field of the wrong type is ignored."""
    if isinstance(document, bytes | str):
        document = decode_card(document)
    if not is_card(document):
        raise CardProblem("this is not an agent card; that is a JSON object with a name and skills")
    capabilities = _capabilities(document)
    extensions = objects(capabilities.get("extensions"))
    card = Card(
        name=_text(document.get("name")),
        description=_text(document.get("description")),
        skills=tuple(_skills(document.get("skills"))),
        interfaces=_interfaces(document),
        streaming=capabilities.get("streaming") is True,
        input_modes=_input_modes(document),
        required_extensions=_texts([e.get("uri") for e in extensions if e.get("required") is True]),
    )
    # Measure the card as the log will hold it, which can be several times its original size.
    if len(logged := msgspec.json.encode(card)) > limits.CARD_BYTES:
        raise CardProblem(_TOO_LARGE)
    try:
        return msgspec.json.decode(logged, type=Card)
    except msgspec.ValidationError as error:
        raise CardProblem(f"a value in the card is too long ({error}); shorten it") from None


def is_card(document: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(document, dict) and bool({"name", "description", "skills"} & document.keys())


def has_extended_card(document: object) -> bool:
    if not is_card(document):
        return False
    older = document.get("supportsAuthenticatedExtendedCard")
    return older is True or _capabilities(document).get("extendedAgentCard") is True


def plain_json(document: object) -> object:
    """Return a card that came as an A2A answer with its decimals as floats, not as raw text."""
    return json.loads(msgspec.json.encode(document))


def decode_card(text: bytes | str) -> object:
    if len(text) > limits.CARD_BYTES:
        raise CardProblem(_TOO_LARGE)
    try:
        document = json.loads(text)
    except ValueError as error:
        raise CardProblem(f"the card is not JSON ({error})") from None
    except RecursionError:
        raise CardProblem(_TOO_DEEP) from None
    if is_nested_beyond(document, limits.NESTING):  # redacting it would overflow the stack
        raise CardProblem(_TOO_DEEP)
    return document


def _text(value: object) -> str:
    # JSON can spell half a surrogate pair, which the log's UTF-8 cannot.
    return value.encode(errors="replace").decode().strip() if isinstance(value, str) else ""


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _texts(value: object) -> tuple[str, ...]:
    return tuple(filter(None, map(_text, _listed(value))))


def _capabilities(card: dict[str, Any]) -> dict[str, Any]:
    capabilities = card.get("capabilities")
    return capabilities if isinstance(capabilities, dict) else {}


def _input_modes(card: dict[str, Any]) -> tuple[str, ...]:
    """Return the media types that the agent or any of its skills takes, if the card says."""
    modes = _texts(card.get("defaultInputModes"))
    for skill in objects(card.get("skills")) if modes else ():
        modes += _texts(skill.get("inputModes"))
    named = {mode.partition(";")[0].strip().lower()[: limits.LABEL_CHARS] for mode in modes}
    # Cards from before 0.3 often say "text", "image", "file" or "data".
    return tuple(sorted({_BARE_MODES.get(m, m if "/" in m else f"{m}/*") for m in named}))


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
    """Return the usable interfaces in the card's order, from both 1.0's and 0.3's fields."""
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
