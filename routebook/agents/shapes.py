"""Converts parts, messages and states between A2A 1.0's shape and that of 0.2 and 0.3."""

from typing import Any

Json = dict[str, Any]

_FILE_FIELDS = {"bytes": "raw", "uri": "url", "mimeType": "mediaType", "name": "filename"}
_WRAPPED = "data_part_compat"  # a2a-sdk's mark on data that is no object, which 0.3 cannot carry
_ROLES = {"user": "ROLE_USER", "agent": "ROLE_AGENT"}


def objects(listed: object) -> list[Json]:
    return [item for item in listed if type(item) is dict] if type(listed) is list else []


def string(value: object) -> str:
    return value if type(value) is str else str(value) if type(value) is int else ""


def texts(parts: list[Json]) -> list[str]:
    return [text for part in parts if type(text := part.get("text")) is str]


def state_of(status: Json) -> str:
    """Such as `input_required`, however the agent spells it."""
    state = string(status.get("state")).lower().removeprefix("task_state_").replace("-", "_")
    return "canceled" if state == "cancelled" else state


def modernise(holder: Json) -> Json:
    """Turns a message or an artifact into 1.0's shape, in place. Unknown fields stay."""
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
