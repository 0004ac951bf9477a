"""The server side of A2A, on a2a-sdk: JSON-RPC (1.0 and 0.3), HTTP+JSON (1.0) and the card.

`routebook.serve` and the A2A gateway each supply a handler.
"""

import codecs
import hashlib
import json
import logging
import re
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from email.utils import formatdate
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

import msgspec
from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import ServerCallContextBuilder, create_rest_routes
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils import errors
from a2a.utils.task import validate_history_length, validate_page_size
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from routebook.agents.json_passthrough import JsonPassthrough
from routebook.agents.shapes import Json, modernise, objects
from routebook.schemas.agents import Skill
from routebook.schemas.free_json import decode_exactly, encode_exactly
from routebook.schemas.limits import ID_CHARS

MOST_PARTS = 1_000
CARD_PATHS = ("/.well-known/agent-card.json", "/.well-known/agent.json")

_INTERFACES = (("JSONRPC", "1.0"), ("JSONRPC", "0.3"), ("HTTP+JSON", "1.0"))
_MODES = ("text/plain", "application/json", "*/*")
_PAGE_SIZE = 50
_is_base64 = re.compile(r"[A-Za-z0-9+/]*").fullmatch
_is_question = re.compile(r'"state":"(input|auth)-required"').search


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Filter out the SDK's logs of bad requests, which quote their text. The caller is told."""
    return not str(record.msg).lower().startswith(("failed to", "request error", "parse error"))


for _name in (
    "a2a.server.routes.jsonrpc_dispatcher",
    "a2a.compat.v0_3.jsonrpc_adapter",
    "a2a.utils.error_handlers",
):
    logging.getLogger(_name).addFilter(_is_our_fault)


class A2aRequest(Request):
    """A request whose body a2a-sdk reads with placeholders in place of free JSON."""

    def __init__(self, request: Request, data: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self.passthrough = JsonPassthrough()
        self.is_forbidden = False  # answered with HTTP 403, since A2A has no such error
        self._data = data.removeprefix(codecs.BOM_UTF8)
        self._rest_body: bytes | None = None
        self._mistake = ""  # in a value that the SDK would garble, or call an internal error

    @staticmethod
    def of(context: ServerCallContext) -> "A2aRequest":
        request: A2aRequest = context.state["request"]
        return request

    def read_message(self, params: a2a.SendMessageRequest) -> tuple[Json, Json]:
        """Return the checked message and the request's metadata, with their exact values."""
        self.check_values()
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        fields = self.passthrough.restore(MessageToDict(params))
        message = modernise(self.passthrough.restore(fields.get("message", {})))
        if not 0 < len(message.get("messageId", "")) <= ID_CHARS:
            raise errors.InvalidParamsError(
                f"message.messageId must have 1 to {ID_CHARS} characters"
            )
        if len(message["parts"]) > MOST_PARTS:
            raise errors.InvalidParamsError(f"the message has over {MOST_PARTS:,} parts; join some")
        return message, fields.get("metadata", {})

    def check_values(self) -> None:
        if self._mistake:
            raise errors.InvalidParamsError(self._mistake)

    async def json(self) -> Any:
        """Return the body as the SDK's JSON-RPC binding reads it."""
        try:
            body = decode_exactly(self._data)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if "json" not in self.headers.get("content-type", "json"):
                raise errors.ContentTypeNotSupportedError(
                    f"the body is not JSON ({error})"
                ) from None
            raise json.JSONDecodeError(str(error), "", 0) from None
        if type(body) is dict and "params" in body:
            body["params"] = self._hide_values(body["params"])
        return body

    async def body(self) -> bytes:
        """Return the body as the SDK's HTTP+JSON binding reads it."""
        if self._rest_body is None and self._data.strip():
            try:
                self._rest_body = encode_exactly(self._hide_values(decode_exactly(self._data)))
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise ParseError(f"the body is not UTF-8 JSON ({error})") from None
        return self._rest_body or b""

    def _hide_values(self, params: object) -> object:
        if type(params) is not dict:
            return params
        for holder in objects([params, params.get("configuration")]):
            if type(length := holder.get("historyLength")) is int and abs(length) >= 2**31:
                self._mistake = "historyLength is out of range; leave it out to get all history"
        hidden = self.passthrough.hide(params)
        if type(message := hidden.get("message")) is dict:
            if type(message.get("parts")) is list:
                del message["parts"][MOST_PARTS + 1 :]  # enough to be refused, and quickly
            for part in objects(message.get("parts")):
                self._standardize_base64(part, "raw")
                self._standardize_base64(part.get("file"), "bytes")
            hidden["message"] = self.passthrough.hide(message)
        return hidden

    def _standardize_base64(self, holder: object, key: str) -> None:
        """Rewrite a file's content in the one form that the SDK decodes without dropping bytes."""
        if type(holder) is dict and type(holder.get(key)) is str:
            text = "".join(holder[key].split()).rstrip("=").replace("-", "+").replace("_", "/")
            if not _is_base64(text) or len(text) % 4 == 1:
                self._mistake = f'a part\'s "{key}" is not base64; give it with no "data:" prefix'
                text = ""
            holder[key] = text + "=" * (-len(text) % 4)


class BaseHandler(RequestHandler):
    """Refuses push notifications and the extended card. Subclasses add the task operations."""

    async def on_get_extended_agent_card(
        self, params: object, context: ServerCallContext
    ) -> NoReturn:
        raise errors.UnsupportedOperationError("there is no extended card")

    async def _refuse_push(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = _refuse_push
    on_get_task_push_notification_config = _refuse_push
    on_list_task_push_notification_configs = _refuse_push
    on_delete_task_push_notification_config = _refuse_push


def read_page(params: a2a.ListTasksRequest) -> tuple[int, int | None]:
    """Return a ListTasks request's page size, and the number in its page token."""
    validate_history_length(params)
    if params.status not in a2a.TaskState.values():
        raise errors.InvalidParamsError("status is not one of A2A's task states")
    if params.HasField("page_size"):
        validate_page_size(params.page_size)
    if not re.fullmatch(r"[0-9]{0,30}", token := params.page_token):
        raise errors.InvalidParamsError("pageToken is not the nextPageToken of an earlier page")
    return params.page_size or _PAGE_SIZE, int(token) if token else None


def operation_routes(handler: BaseHandler, prefix: str = "") -> list[Route]:
    """Return the routes of both bindings. JSON-RPC is a POST to `prefix` itself."""
    rpc = JsonRpcDispatcher(handler, _Contexts(), enable_v0_3_compat=True).handle_requests
    operations = [(path, rpc, ["POST"]) for path in {prefix or "/", f"{prefix}/"}]
    operations += [
        (route.path, route.endpoint, list(route.methods or ()))
        for route in create_rest_routes(handler, _Contexts(), path_prefix=prefix)
        if isinstance(route, Route)  # not the mount for tenants, which would match every path
    ]
    return [
        Route(path, partial(_respond, operation), methods=methods)
        for path, operation, methods in operations
    ]


class _Contexts(ServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        if isinstance(request, A2aRequest):
            request.check_values()
        return ServerCallContext(state={"headers": request.headers, "request": request})


async def _respond(
    operation: Callable[[Request], Awaitable[Response]], received: Request
) -> Response:
    request = A2aRequest(received, await received.body())
    response = await operation(request)
    if isinstance(response, EventSourceResponse):
        response.body_iterator = _restored(response.body_iterator, request.passthrough)
        return response
    text = request.passthrough.restore_in_text(bytes(response.body).decode())
    # The binding has had two media types, and a caller that wants the newer one names it.
    is_asked_for = str(response.media_type) in request.headers.get("accept", "")
    media_type = response.media_type if is_asked_for else "application/json"
    return Response(
        text, 403 if request.is_forbidden else response.status_code, media_type=media_type
    )


async def _restored(
    events: AsyncIterable[Any], passthrough: JsonPassthrough
) -> AsyncIterator[dict[str, str]]:
    async for event in events:
        fields = event if type(event) is dict else {"data": event.data, "event": event.event}
        data = fields["data"]
        if _is_question(data):  # a question ends a 0.3 stream, which the SDK does not say
            data = data.replace('"final":false', '"final":true')
        yield fields | {"data": passthrough.restore_in_text(data)}


def base_url(request: Request) -> str:
    """Return the address that the caller used, up to the path."""
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else "http"
    return f"{scheme}://{request.headers.get('host', '')}"


def card_json(
    name: str, description: str, skills: Iterable[Skill], url: str, *, needs_token: bool
) -> bytes:
    """Return an agent card that has the shapes of both 1.0 and 0.3."""
    card = a2a.AgentCard(
        name=name,
        description=description,
        version=version("routebook"),
        supported_interfaces=[
            a2a.AgentInterface(
                url=url if binding == "JSONRPC" else url.rstrip("/"),  # paths are added to it
                protocol_binding=binding,
                protocol_version=spoken,
            )
            for binding, spoken in _INTERFACES
        ],
        capabilities=a2a.AgentCapabilities(streaming=True, push_notifications=False),
        default_input_modes=_MODES,
        default_output_modes=_MODES,
        skills=[
            a2a.AgentSkill(
                id=skill.id,
                name=skill.name or skill.id,
                description=skill.description or skill.name or skill.id,
                tags=skill.tags or [skill.id],
                examples=skill.examples,
            )
            for skill in skills
        ],
    )
    if needs_token:
        card.security_schemes["token"].http_auth_security_scheme.scheme = "bearer"
        card.security_requirements.append(
            a2a.SecurityRequirement(schemes={"token": a2a.StringList()})
        )
    return msgspec.json.encode(agent_card_to_dict(card))


@dataclass
class ServedCard:
    """A card's JSON. It can be cached, and a caller of A2A 1.0 gets it without 0.3's fields."""

    body: bytes
    modified: str = field(default_factory=partial(formatdate, usegmt=True))

    def response(self, request: Request) -> Response:
        body = self.body
        if request.headers.get("a2a-version", "").startswith("1."):  # its schema allows no more
            card = ParseDict(decode_exactly(body), a2a.AgentCard(), ignore_unknown_fields=True)
            body = encode_exactly(MessageToDict(card))
        etag = f'"{hashlib.sha256(body).hexdigest()[:32]}"'
        headers = {"ETag": etag, "Last-Modified": self.modified, "Cache-Control": "max-age=15"}
        headers["Vary"] = "A2A-Version"
        if etag in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(body, 200, headers, "application/json")
