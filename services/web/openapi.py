"""The OpenAPI description of the HTTP API, built on the published message schemas."""

import json
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import get_args

from routebook.agents.shapes import Json
from routebook.schemas.messages import HoldReason

_ERRORS = {
    "400": "The task or the request is not valid. The code is invalid_task or invalid_request.",
    "401": "The bearer token is missing or wrong.",
    "403": "The caller may not do this, or a page of another site sent the request.",
    "404": "There is no such route (unknown_route) or task (not_found).",
    "409": "The id has been used for a task with other content or another route (id_conflict).",
    "413": "The body is over 2 MiB.",
    "503": "NATS or the coordinator does not answer, or there is no free space (unavailable).",
}
_STRING = {"type": "string"}
_ROUTE = {
    "name": "route",
    "in": "query",
    "description": "The route to take.",
    "schema": _STRING | {"default": "default"},
}
_PREFER = {
    "name": "Prefer",
    "in": "header",
    "description": "respond-async: answer 202 at once. wait=N: answer within N seconds.",
    "schema": _STRING,
}
_ID = {
    "name": "id",
    "in": "path",
    "required": True,
    "description": "The task's id, percent-encoded.",
    "schema": _STRING,
}


@cache
def openapi_document(*, needs_token: bool) -> Json:
    task_body = {"required": True, "content": _content("Task")}
    result = {"description": "The task has ended, in any status.", "content": _content("Result")}
    still_open = {
        "description": "The task is stored, and has no Result yet.",
        "headers": {"Location": {"description": "Where to get the Result.", "schema": _STRING}},
        "content": _content("OpenTask"),
    }
    decision = {"description": "The Decision that it would get.", "content": _content("Decision")}
    send_task = {
        "operationId": "sendTask",
        "summary": "Send a task, and wait for its Result",
        "parameters": [_ROUTE, _PREFER],
        "requestBody": task_body,
        "responses": {"200": result, "202": still_open} | _errors(),
    }
    get_result = {
        "operationId": "getResult",
        "summary": "Get a task's Result",
        "parameters": [_ID, _PREFER],
        "responses": {"200": result, "202": still_open} | _errors("409", "413"),
    }
    preview = {
        "operationId": "previewRoute",
        "summary": "Ask where a task would go. Nothing is sent or logged",
        "parameters": [_ROUTE],
        "requestBody": task_body,
        "responses": {"200": decision} | _errors("409"),
    }
    any_object = {"application/json": {"schema": {"type": "object"}}}
    describe = {
        "operationId": "getOpenApi",
        "summary": "Get this document",
        "responses": {"200": {"description": "This document.", "content": any_object}},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Routebook", "version": version("routebook")},
        "servers": [{"url": "/"}],
        "security": [{"token": []}] if needs_token else [],
        "paths": {
            "/api/tasks": {"post": send_task},
            "/api/tasks/{id}": {"get": get_result},
            "/api/route": {"post": preview},
            "/api/openapi.json": {"get": describe},
        },
        "components": {
            "schemas": _schemas(),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _schemas() -> Json:
    schemas: Json = {
        "OpenTask": _object(task_id=_STRING, status={"const": "open"}),
        "Failure": _object(
            task_id={"type": ["string", "null"]}, error=_object(code=_STRING, message=_STRING)
        ),
    }
    schemas["OpenTask"]["properties"]["held"] = {"enum": list(get_args(HoldReason))}
    for name in ("Task", "Result", "Decision"):
        text = files("routebook.schemas").joinpath(f"json/{name.lower()}.schema.json").read_text()
        schema = json.loads(text.replace("#/definitions/", "#/components/schemas/"))
        del schema["$schema"]
        schemas |= schema.pop("definitions", {}) | {name: schema}
    return schemas


def _object(**properties: object) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _content(schema: str) -> Json:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}}


def _errors(*left_out: str) -> Json:
    """Describe the error responses. A request refused before it reaches the API gets plain text."""
    content = _content("Failure") | {"text/plain": {"schema": _STRING}}
    return {
        status: {"description": meaning, "content": content}
        for status, meaning in _ERRORS.items()
        if status not in left_out
    }
