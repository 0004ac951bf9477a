"""The dialects of A2A (a version and a binding), and each operation's request in each of them."""

from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from routebook.agents import addresses
from routebook.agents.shapes import Json, older_part, older_rest_part
from routebook.schemas.agents import Endpoint, Interface

_encode = msgspec.json.Encoder().encode

_OLDER_METHODS = {
    "SendMessage": "message/send",
    "SendStreamingMessage": "message/stream",
    "GetTask": "tasks/get",
    "CancelTask": "tasks/cancel",
    "GetExtendedAgentCard": "agent/getAuthenticatedExtendedCard",
}
CURRENT_HEADERS = {"A2A-Version": "1.0"}


class OutgoingMessage(msgspec.Struct, gc=False):
    """A message for an agent. Its parts are in 1.0's shape."""

    message_id: str
    context_id: str
    parts: list[Json]
    metadata: Any = None
    task_id: str | None = None
    trace: dict[str, str] = {}


class HttpRequest(NamedTuple):
    url: str
    body: bytes | None  # None: a GET
    headers: dict[str, str]


@dataclass(frozen=True, slots=True)
class Dialect:
    """A binding and a version, with the address at which they are spoken."""

    url: str
    rest: bool  # HTTP+JSON; else JSON-RPC
    current: bool  # 1.0; else 0.3, which also serves for 0.2
    tenant: str = ""

    def __str__(self) -> str:
        binding = "HTTP+JSON" if self.rest else "JSON-RPC"
        return f"A2A {'1.0' if self.current else '0.3'} over {binding}"

    @property
    def older_rest(self) -> bool:
        return self.rest and not self.current

    @property
    def paths(self) -> tuple[str, bool, bool]:
        """A key shared by dialects that use the same paths, so that one 404 rules them all out."""
        return self.url, self.rest, self.older_rest

    def send(self, outgoing: OutgoingMessage, *, stream: bool, wait: bool) -> HttpRequest:
        message: Json = {"messageId": outgoing.message_id}
        if outgoing.context_id:
            message["contextId"] = outgoing.context_id
        if outgoing.task_id:
            message["taskId"] = outgoing.task_id
        if (metadata := outgoing.metadata) is not None:
            message["metadata"] = metadata if type(metadata) is dict else {"value": metadata}
        params: Json = {"message": message}
        # Servers differ on whether they wait by default, so the flag is always given.
        if self.current:
            message["role"], message["parts"] = "ROLE_USER", outgoing.parts
            params["configuration"] = {"returnImmediately": not (wait or stream)}
        elif self.rest:
            message["role"] = "ROLE_USER"
            message["content"] = [older_rest_part(part) for part in outgoing.parts]
            params["configuration"] = {"blocking": wait or stream}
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
        return HttpRequest(
            request.url, request.body, {**request.headers, **outgoing.trace, "Accept": accept}
        )

    def get(self, task_id: str) -> HttpRequest:
        if self.rest:
            return self._rest(_task_path(task_id))
        return self._rpc("GetTask", {"id": task_id})

    def cancel(self, task_id: str) -> HttpRequest:
        if self.rest:
            return self._rest(f"{_task_path(task_id)}:cancel", {})
        return self._rpc("CancelTask", {"id": task_id})

    def list(self, context_id: str) -> HttpRequest:
        if self.rest:
            return self._rest("/tasks", query=urlencode({"contextId": context_id}))
        return self._rpc("ListTasks", {"contextId": context_id})

    def extended_card(self) -> HttpRequest:
        if self.rest:
            return self._rest("/extendedAgentCard" if self.current else "/card")
        return self._rpc("GetExtendedAgentCard", {})

    def _rpc(self, method: str, params: Json) -> HttpRequest:
        if not self.current:
            method = _OLDER_METHODS[method]
        elif self.tenant:
            params["tenant"] = self.tenant
        body = _encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        return HttpRequest(self.url, body, CURRENT_HEADERS if self.current else {})

    def _rest(self, path: str, body: Json | None = None, query: str = "") -> HttpRequest:
        base = urlsplit(self.url)
        folder = base.path.rstrip("/")
        if not self.current:
            folder = folder.removesuffix("/v1") + "/v1"
        elif self.tenant:
            folder += f"/{quote(self.tenant, safe='')}"
        url = base._replace(path=folder + path, query="&".join(filter(None, (base.query, query))))
        headers = CURRENT_HEADERS if self.current else {}
        return HttpRequest(url.geturl(), None if body is None else _encode(body), headers)


def _task_path(task_id: str) -> str:
    return f"/tasks/{quote(task_id, safe='')}"


def dialects_of(endpoint: Endpoint) -> list[Dialect]:
    """Return the dialects to try, likeliest first: those that the card offers, then the rest."""
    # 1.0 comes first, since only it can find a task again by its context. Then JSON-RPC, since
    # 0.3's HTTP+JSON has no error codes.
    offers = sorted(
        endpoint.interfaces,
        key=lambda offer: 0 if offer.version == "1.0" else 1 if offer.binding == "JSONRPC" else 2,
    )
    claimed, guessed = [], []
    for offer in offers or [Interface("", "JSONRPC", "1.0")]:
        rest, current = offer.binding == "HTTP+JSON", offer.version == "1.0"
        for rank, url in enumerate(addresses.endpoints(endpoint.url, offer.url)):
            claimed.append((rank, Dialect(url, rest, current, offer.tenant)))
            others = ((False, True), (False, False), (True, True), (True, False))
            guessed += [(rank, Dialect(url, *other, offer.tenant)) for other in others]
    ranked = sorted(claimed + guessed, key=lambda entry: entry[0])
    return list(dict.fromkeys(dialect for _, dialect in ranked))
