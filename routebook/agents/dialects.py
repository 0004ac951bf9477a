"""The ways to call an agent, and each operation's request in each of them."""

from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from routebook.agents import addresses
from routebook.agents.shapes import Json, older_part
from routebook.schemas.agents import Endpoint, Interface

_encode = msgspec.json.Encoder().encode

_OLDER_METHODS = {
    "SendMessage": "message/send",
    "SendStreamingMessage": "message/stream",
    "GetTask": "tasks/get",
    "CancelTask": "tasks/cancel",
}
_CURRENT_HEADERS = {"A2A-Version": "1.0"}


class Outgoing(msgspec.Struct, gc=False):
    """A message for an agent. Its parts are in 1.0's shape."""

    message_id: str
    context_id: str
    parts: list[Json]
    metadata: Any = None
    task_id: str | None = None
    trace: dict[str, str] = {}


class Request(NamedTuple):
    url: str
    body: bytes | None  # None: a GET
    headers: dict[str, str]


@dataclass(frozen=True, slots=True)
class Way:
    """An address, with the binding and the version that are spoken there."""

    url: str
    rest: bool
    current: bool  # 1.0; else 0.3, which also serves for 0.2
    tenant: str = ""

    def __str__(self) -> str:
        binding = "HTTP+JSON" if self.rest else "JSON-RPC"
        return f"A2A {'1.0' if self.current else '0.3'} over {binding}"

    def send(self, outgoing: Outgoing, *, stream: bool, wait: bool) -> Request:
        message: Json = {"messageId": outgoing.message_id}
        if outgoing.context_id:
            message["contextId"] = outgoing.context_id
        if outgoing.task_id:
            message["taskId"] = outgoing.task_id
        if (metadata := outgoing.metadata) is not None:
            message["metadata"] = metadata if type(metadata) is dict else {"value": metadata}
        params: Json = {"message": message}
        # Servers differ on the default, so the flag is always given.
        if self.current:
            message["role"], message["parts"] = "ROLE_USER", outgoing.parts
            params["configuration"] = {"returnImmediately": not (wait or stream)}
        else:
            message["kind"], message["role"] = "message", "user"
            message["parts"] = [older_part(part) for part in outgoing.parts]
            # Early 0.2 servers require the list of modes; empty, it restricts nothing.
            params["configuration"] = {"blocking": wait or stream, "acceptedOutputModes": []}
        if self.rest:
            request = self._rest("/message:stream" if stream else "/message:send", params)
        else:
            request = self._rpc("SendStreamingMessage" if stream else "SendMessage", params)
        accept = "text/event-stream" if stream else "application/json, application/a2a+json"
        return Request(
            request.url, request.body, {**request.headers, **outgoing.trace, "Accept": accept}
        )

    def get(self, task_id: str) -> Request:
        if self.rest:
            return self._rest(f"/tasks/{quote(task_id, safe='')}")
        return self._rpc("GetTask", {"id": task_id})

    def cancel(self, task_id: str) -> Request:
        if self.rest:
            return self._rest(f"/tasks/{quote(task_id, safe='')}:cancel", {})
        return self._rpc("CancelTask", {"id": task_id})

    def list(self, context_id: str) -> Request:
        if self.rest:
            return self._rest("/tasks", query=urlencode({"contextId": context_id}))
        return self._rpc("ListTasks", {"contextId": context_id})

    def _rpc(self, method: str, params: Json) -> Request:
        if not self.current:
            method = _OLDER_METHODS[method]
        elif self.tenant:
            params["tenant"] = self.tenant
        body = _encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        return Request(self.url, body, _CURRENT_HEADERS if self.current else {})

    def _rest(self, path: str, body: Json | None = None, query: str = "") -> Request:
        base = urlsplit(self.url)
        tenant = f"/{quote(self.tenant, safe='')}" if self.tenant else ""
        url = base._replace(
            path=base.path.rstrip("/") + tenant + path,
            query="&".join(filter(None, (base.query, query))),
        )
        return Request(url.geturl(), None if body is None else _encode(body), _CURRENT_HEADERS)


def ways_to(endpoint: Endpoint) -> list[Way]:
    """Every way that may work, likeliest first: what the card says, then what it may mean."""
    # 1.0 comes first, since only it can find a task again by its context.
    offers = sorted(endpoint.interfaces, key=lambda offer: offer.version != "1.0")
    claimed, guessed = [], []
    for offer in offers or [Interface("", "JSONRPC", "1.0")]:
        rest, current = offer.binding == "HTTP+JSON", offer.version == "1.0"
        for rank, url in enumerate(addresses.endpoints(endpoint.url, offer.url)):
            claimed.append((rank, Way(url, rest, current or rest, offer.tenant)))
            others = ((False, True), (False, False), (True, True))
            guessed += [(rank, Way(url, *other, offer.tenant)) for other in others]
    ranked = sorted(claimed + guessed, key=lambda entry: entry[0])
    return list(dict.fromkeys(way for _, way in ranked))
