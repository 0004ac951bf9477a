"""The front door's routes: the card, and a2a-sdk's JSON-RPC endpoint."""

import asyncio
import codecs
import json
import logging
import re
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing
from typing import Any

import msgspec
from a2a.server.context import ServerCallContext
from a2a.server.routes import ServerCallContextBuilder
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from routebook.broker.bus import Bus
from routebook.client.asynchronous import Client
from routebook.schemas.free_json import decode_exactly
from routebook.schemas.headers import carried, identity_of
from routebook.services.tracing import Span, start_request_span
from routebook.services.web.gateway.admission import MOST_PARTS
from routebook.services.web.gateway.card import card_json, skills_of
from routebook.services.web.gateway.handler import Call, Handler
from routebook.services.web.gateway.json_passthrough import JsonPassthrough
from routebook.services.web.state_projection import StateProjection

_is_question = re.compile(r'"state":"(input|auth)-required"').search


def _is_a_fault_of_ours(record: logging.LogRecord) -> bool:
    """The SDK logs each bad request as an error. The caller has been told, and that is enough."""
    return not str(record.msg).startswith(("Failed to", "Request Error"))


for _name in ("a2a.server.routes.jsonrpc_dispatcher", "a2a.compat.v0_3.jsonrpc_adapter"):
    logging.getLogger(_name).addFilter(_is_a_fault_of_ours)


class _RpcRequest(Request):
    """Shows the SDK its body with tickets in place of free JSON."""

    def __init__(self, request: Request, data: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._data = data
        # With the body read, all that is left to receive is the caller's hanging up.
        self.call = Call(JsonPassthrough(), carried(request.headers), request.receive)

    async def json(self) -> Any:
        try:
            body = decode_exactly(self._data.removeprefix(codecs.BOM_UTF8))
        except msgspec.DecodeError as error:
            raise json.JSONDecodeError(str(error), "", 0) from None
        if type(body) is dict and type(body.get("params")) is dict:
            body["params"] = params = self.call.cloakroom.check_in(body["params"])
            if type(message := params.get("message")) is dict:
                if type(message.get("parts")) is list:
                    del message["parts"][MOST_PARTS + 1 :]  # enough to be refused, and quickly
                params["message"] = self.call.cloakroom.check_in(message)
        return body


class _Contexts(ServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        assert isinstance(request, _RpcRequest)
        return ServerCallContext(state={"headers": request.headers, "call": request.call})


class FrontDoor:
    def __init__(self, bus: Bus, mirror: StateProjection) -> None:
        self._mirror, self._client = mirror, Client(bus)
        handler = Handler(bus, self._client, mirror)
        self._rpc = JsonRpcDispatcher(handler, _Contexts(), enable_v0_3_compat=True)
        self._last_card: tuple[object, bytes] = None, b""
        self.routes = [
            Route("/.well-known/agent-card.json", self._card),
            Route("/.well-known/agent.json", self._card),
            Route("/", self._answer, methods=["POST"]),
        ]

    async def run(self) -> None:
        async with aclosing(self._client):
            await asyncio.Event().wait()

    async def _card(self, request: Request) -> Response:
        state = await self._mirror.current()
        registry, identity = state.registry, identity_of(state.public_key)
        scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else "http"
        url, guarded = f"{scheme}://{request.headers['host']}/", request.app.state.guarded
        key, card = self._last_card
        if key != (key := (registry.revision, identity, url)):
            card = await asyncio.to_thread(
                lambda: card_json(skills_of(registry, identity), identity, url, guarded=guarded)
            )
            self._last_card = key, card
        return Response(card, 200, {"Cache-Control": "no-cache"}, "application/json")

    async def _answer(self, request: Request) -> Response:
        rpc = _RpcRequest(request, await request.body())
        call = rpc.call
        span = start_request_span(call.headers)
        response = await self._rpc.handle_requests(rpc)
        if isinstance(response, EventSourceResponse):
            response.body_iterator = _redeemed(response.body_iterator, call, span)
            return response
        _end(span, call)
        text = call.cloakroom.redeem(bytes(response.body).decode())
        return Response(text, media_type="application/json")


async def _redeemed(
    events: AsyncIterable[Any], call: Call, span: Span | None
) -> AsyncIterator[dict[str, str]]:
    try:
        async for event in events:
            data = event["data"]
            if _is_question(data):  # it ends a 0.3 stream, which the SDK does not say
                data = data.replace('"final":false', '"final":true')
            yield event | {"data": call.cloakroom.redeem(data)}
    finally:
        _end(span, call)


def _end(span: Span | None, call: Call) -> None:
    if span:
        span.note(task_id=call.task_id)
        span.end()
