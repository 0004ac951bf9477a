"""Writes the JSON Schema and AsyncAPI files in schemas/json from the message classes."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

import msgspec

from routebook.schemas import limits
from routebook.schemas.messages import Decision, Method, Progress, Result, Task
from routebook.schemas.subjects import Names

FOLDER = Path(__file__).parent.parent / "schemas" / "json"
MESSAGES = (Task, Decision, Result, Progress)
Json = dict[str, Any]

PARAMETERS = {
    "route": "A route's name.",
    "key": "The task's id where that has only ASCII letters, digits, - and _; "
    "otherwise = and the id's hex SHA-256.",
}


def documents() -> dict[str, Json]:
    schemas = {_file_of(message): _schema(message) for message in MESSAGES}
    return {**schemas, "asyncapi.json": _asyncapi()}


def _file_of(message: type) -> str:
    return f"{message.__name__.lower()}.schema.json"


def _schema(message: type) -> Json:
    _, parts = msgspec.json.schema_components([message], ref_template="#/definitions/{name}")
    schema = parts.pop(message.__name__)
    if message is Task:
        _add_task_rules(schema)
    if message is Decision:
        schema["properties"]["method"] = {"enum": list(get_args(Method))}
        schema["required"] = list(schema["properties"])
    # Draft 7 is the one that AsyncAPI 3 embeds.
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema, "definitions": parts}


def _add_task_rules(schema: Json) -> None:
    """What `parse_task` demands beyond the fields' types."""
    fields = schema["properties"]
    fields["id"]["maxLength"] = fields["user_id"]["maxLength"] = limits.ID_CHARS
    for name in ("required_skills", "preferred_skills"):
        fields[name]["maxItems"] = limits.NAMES_PER_TASK
    texts = ("text", "url", "raw", "mediaType", "filename")
    fields["parts"]["items"] = {
        "description": "An A2A 1.0 part. `raw` is base64.",
        "properties": {
            **{name: {"type": ["string", "null"]} for name in texts},
            "data": {},
            "metadata": {"type": ["object", "null"]},
        },
        "additionalProperties": False,
        "oneOf": [_has(name, {"not": {"type": "null"}}) for name in ("text", "data", "url", "raw")],
    }
    for field in fields.values():
        if "anyOf" in field:
            field["anyOf"].append({"enum": ["", [], {}]})
    schema["additionalProperties"] = False
    schema["anyOf"] = [
        _has("text", {"type": "string", "pattern": r"\S"}),
        _has("parts", {"type": "array", "minItems": 1}),
    ]


def _has(name: str, rule: Json) -> Json:
    return {"required": [name], "properties": {name: rule}}


def _asyncapi() -> Json:
    names = Names()
    channels = {
        "tasks": (names.tasks(), Task, f"Tasks for the default route; in {names.task_stream}."),
        "routedTasks": (names.tasks("{route}"), Task, "Tasks for a named route."),
        "decisions": (
            names.decisions("{route}"),
            Decision,
            f"One for each attempt; read them from the stream {names.decision_stream}.",
        ),
        "results": (
            names.results("{key}"),
            Result,
            f"Exactly one for each task; read them from the stream {names.result_stream}.",
        ),
        "stored": (names.stored("{key}"), Result, "Each Result again, live, once it is stored."),
        "progress": (names.progress("{key}"), Progress, "An agent's live updates; not stored."),
    }
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "Routebook",
            "version": version("routebook"),
            "description": "Routebook receives tasks and sends the rest. "
            "The first word of each subject is the namespace.",
        },
        "defaultContentType": "application/json",
        "servers": {"local": {"host": "127.0.0.1:4222", "protocol": "nats"}},
        "channels": {name: _channel(*channel) for name, channel in channels.items()},
        "operations": {
            name: {
                "action": "receive" if message is Task else "send",
                "channel": {"$ref": f"#/channels/{name}"},
            }
            for name, (_, message, _) in channels.items()
        },
        "components": {
            "messages": {
                message.__name__: {"payload": {"$ref": f"./{_file_of(message)}"}}
                for message in MESSAGES
            }
        },
    }


def _channel(address: str, message: type, description: str) -> Json:
    channel: Json = {
        "address": address,
        "description": description,
        "messages": {message.__name__: {"$ref": f"#/components/messages/{message.__name__}"}},
    }
    for name, meaning in PARAMETERS.items():
        if f"{{{name}}}" in address:
            channel["parameters"] = {name: {"description": meaning}}
    return channel


if __name__ == "__main__":
    for file, document in documents().items():
        (FOLDER / file).write_text(json.dumps(document, indent=2) + "\n", "utf-8")
