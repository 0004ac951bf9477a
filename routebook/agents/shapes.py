"""Converts parts, messages and states between A2A 1.0's shape and that of 0.2 and 0.3."""

import base64
import re
from contextlib import suppress
from typing import Any

Json = dict[str, Any]

_FILE_FIELDS = {"bytes": "raw", "uri": "url", "mimeType": "mediaType", "name": "filename"}
_WRAPPED = "data_part_compat"  # a2a-sdk's mark on data that is no object, which 0.3 cannot carry
_AGNO_THOUGHT = ("agno_content_category", "reasoning")
_REST_FILE_FIELDS = {"bytes": "fileWithBytes", "uri": "fileWithUri"}
_is_base64 = re.compile(rb"[A-Za-z0-9+/]*={0,2}").fullmatch
_ROLES = {"user": "ROLE_USER", "agent": "ROLE_AGENT"}


def objects(listed: object) -> list[Json]:
    return [item for item in listed if type(item) is dict] if type(listed) is list else []


def string(value: object) -> str:
    return value if type(value) is str else str(value) if type(value) is int else ""


def texts(parts: list[Json]) -> list[str]:
    """Return the text of each part, except for a model's reasoning."""
    return [
        text
        for part in parts
        if type(text := part.get("text")) is str and not ("metadata" in part and is_thought(part))
    ]


def is_thought(holder: Json) -> bool:
    """Whether a framework has marked a part or a message as its model's reasoning."""
    metadata = holder.get("metadata")
    return type(metadata) is dict and any(
        (value is True and key.endswith("thought")) or (key, value) == _AGNO_THOUGHT
        for key, value in metadata.items()
    )


def state_of(status: Json) -> str:
    """Return the state's name in one spelling, such as `input_required`."""
    state = string(status.get("state")).lower().removeprefix("task_state_").replace("-", "_")
    return "canceled" if state == "cancelled" else state


def modernise(holder: Json) -> Json:
    """Turn a message or an artifact into 1.0's shape, in place. Unknown fields stay."""
    holder.pop("kind", None)
    if "role" in holder:
        holder["role"] = _ROLES.get(string(holder["role"]), holder["role"])
    holder["parts"] = parts = objects(holder.get("parts"))
    for part in parts:
        if not part.pop("kind", None):
            part.pop("type", None)
        if type(part.get("file")) is dict:
            fields = part.pop("file").items()
            part.update({_FILE_FIELDS.get(key, key): v for key, v in fields if v is not None})
        elif "metadata" in part:
            _unwrap(part)
    return holder


def _unwrap(part: Json) -> None:
    metadata, data = part["metadata"], part.get("data")
    if type(metadata) is dict and type(data) is dict and metadata.pop(_WRAPPED, None):
        part["data"] = data.get("value")
        if not metadata:
            del part["metadata"]


def older_part(part: Json) -> Json:
    older: Json = {"metadata": part["metadata"]} if "metadata" in part else {}
    if "text" in part:
        return older | {"kind": "text", "text": part["text"]}
    if type(part.get("data")) is dict:
        return older | {"kind": "data", "data": part["data"]}
    if "data" in part:
        metadata = part.get("metadata", {}) | {_WRAPPED: True}
        return {"kind": "data", "data": {"value": part["data"]}, "metadata": metadata}
    file = {old: part[new] for old, new in _FILE_FIELDS.items() if new in part}
    if "bytes" in file:  # 1.0 takes either alphabet of base64, with or without padding
        standard = file["bytes"].replace("-", "+").replace("_", "/")
        file["bytes"] = standard + "=" * (-len(standard) % 4)
    return older | {"kind": "file", "file": file}


def older_rest_part(part: Json) -> Json:
    """Convert a part for 0.3 over HTTP+JSON, which is the JSON form of that version's protobuf."""
    older = older_part(part)
    kind = older.pop("kind")
    if kind == "data":
        older["data"] = {"data": older["data"]}
    elif kind == "file":
        file = older["file"]
        if "bytes" in file:  # a2a-sdk takes the field's bytes to be base64 text
            file["bytes"] = base64.b64encode(file["bytes"].encode()).decode()
        older["file"] = {_REST_FILE_FIELDS.get(key, key): value for key, value in file.items()}
    return older


def from_older_rest(holder: Json) -> None:
    """Turn a reply in 0.3 over HTTP+JSON into the shape of 0.3 over JSON-RPC, in place."""
    for key in ("task", "statusUpdate", "artifactUpdate", "status", "message", "artifact"):
        if type(holder.get(key)) is dict:
            from_older_rest(holder[key])
    for inner in objects(holder.get("history")) + objects(holder.get("artifacts")):
        from_older_rest(inner)
    if "content" in holder:
        holder["parts"] = holder.pop("content")
    for part in objects(holder.get("parts")):
        if type(part.get("data")) is dict:
            part["data"] = part["data"].get("data", {})
        elif type(file := part.get("file")) is dict:
            for key, rest_key in _REST_FILE_FIELDS.items():
                file[key] = file.pop(rest_key, None)
            with suppress(ValueError, TypeError):
                if _is_base64(inner_text := base64.b64decode(file["bytes"])):
                    file["bytes"] = inner_text.decode()
