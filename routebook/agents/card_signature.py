"""Checks an agent card's signature against a key that the operator has configured.

A signature is a JWS over the RFC 8785 form of the card without its signatures. A key that the card
itself names (`jku`) is never fetched, since whoever forges a card can name a key too.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import jwt
import rfc8785
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from jwt.utils import base64url_encode

from routebook.agents.errors import CardProblem
from routebook.agents.shapes import Json, objects

_ALGORITHMS = [
    "EdDSA",
    *(f"{kind}{bits}" for kind in ("ES", "RS", "PS") for bits in (256, 384, 512)),
]
_MAX_SIGNATURES = 8


def signed_part(card: object, key_file: str) -> Json:
    """Return the fields of a card that the key has signed, or raise `CardProblem`."""
    keys = _read_keys(key_file)
    if type(card) is not dict or not (signatures := objects(card.get("signatures"))):
        raise CardProblem("the card is not signed, and card_key says that it must be")
    unsigned = {field: value for field, value in card.items() if field != "signatures"}
    with suppress(ValueError, RecursionError):  # the card has no canonical form
        for form in _signed_forms(unsigned):
            payload = base64url_encode(rfc8785.dumps(form)).decode()
            for signature, key in product(signatures[:_MAX_SIGNATURES], keys):
                token = f"{signature.get('protected')}.{payload}.{signature.get('signature')}"
                with suppress(jwt.PyJWTError, TypeError, ValueError):
                    jwt.api_jws.decode(token, key, _ALGORITHMS)
                    return form
    raise CardProblem(
        f"the card's signature does not match card_key {key_file}; the card was changed after it "
        "was signed, or another key signed it"
    )


def _signed_forms(card: Json) -> Iterator[Json]:
    """Yield the forms that may be signed: the card as served, then as the SDKs reduce it."""
    from a2a.types import AgentCard
    from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

    yield card
    yield _without_empty(card) or {}
    with suppress(ParseError, TypeError):  # a server may add 0.3's fields after signing
        known = MessageToDict(ParseDict(card, AgentCard(), ignore_unknown_fields=True))
        yield _without_empty(known) or {}


def _without_empty(value: Any) -> Any:
    if type(value) is dict:
        fields = ((field, _without_empty(item)) for field, item in value.items())
        return {field: item for field, item in fields if item is not None} or None
    if type(value) is list:
        return [item for item in map(_without_empty, value) if item is not None] or None
    return None if value == "" else value


def _read_keys(path: str) -> list[Any]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig").strip()
        if not text.startswith("{"):
            return [load_pem_public_key(text.encode())]
        document = json.loads(text)
        return [key.key for key in jwt.PyJWKSet(document.get("keys", [document])).keys]
    except OSError as error:
        raise CardProblem(f"card_key {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CardProblem(f"card_key {path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, TypeError, RecursionError, UnsupportedAlgorithm, jwt.PyJWTError):
        raise CardProblem(f"card_key {path} is not a public key in PEM or JWK form") from None
