"""A light A2A agent that does what a test scripts, and counts what it is asked.

    async with ScriptedAgent("billing", skills=["refunds"]) as agent:   # echoes each task
        ...
        assert agent.texts == ["Refund my order"]

A script is `async def script(call)`, run for each message. It returns the answer's text, a task
(`call.task(...)`), a message (`call.say(...)`) or a raw aiohttp response. A script that wants to
stream returns `await call.stream(events)`. Tasks are kept, so that they can be got, listed and
cancelled, and `agent.finish(task_id)` ends one that was left working.
"""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest
from aiohttp import web

_OPERATIONS = {
    "1.0": {
        "SendMessage": "send",
        "SendStreamingMessage": "stream",
        "GetTask": "get",
        "CancelTask": "cancel",
        "ListTasks": "list",
    },
    "0.3": {
        "message/send": "send",
        "message/stream": "stream",
        "tasks/get": "get",
        "tasks/cancel": "cancel",
    },
}


def error(code, message="scripted error", status=200, **headers):
    body = {"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": message}}
    return web.json_response(body, status=status, headers=headers)


def raw_result(text):
    """A reply whose result is this JSON text, byte for byte."""
    return web.Response(text=f'{{"jsonrpc":"2.0","id":1,"result":{text}}}')


async def echo(call):
    return call.text


async def keep_working(call):
    return call.task("working")


async def decline(call):
    return call.task("rejected", said="Not my line of work.")


async def hang(call):
    await asyncio.Event().wait()


def in_turn(*scripts):
    """Runs each script once, and the last one from then on."""
    waiting = list(scripts)

    async def script(call):
        return await (waiting.pop(0) if len(waiting) > 1 else waiting[0])(call)

    return script


def replying(make):
    """A script from a plain function of the call."""

    async def script(call):
        return make(call)

    return script


@dataclass
class Call:
    agent: "ScriptedAgent"
    request: web.Request
    body: bytes
    operation: str
    params: dict
    task_id: str = ""

    @property
    def message(self):
        return self.params["message"]

    @property
    def text(self):
        return "".join(part.get("text", "") for part in self.message["parts"])

    def say(self, *texts):
        return self.agent.message(*texts)

    def task(self, state="completed", text=None, *, said=None, artifacts=None):
        """Creates or updates the task of this call, and returns it."""
        task = self.agent.tasks.setdefault(
            self.task_id,
            self.agent.tagged("task", id=self.task_id, contextId=self.message.get("contextId")),
        )
        if self.message not in task.setdefault("history", []):
            task["history"].append(self.message)
        return self.agent.finish(self.task_id, text, state, said=said, artifacts=artifacts)

    def status(self, state, said=None):
        status = self.task(state, said=said)["status"]
        return self.agent.tagged("status-update", taskId=self.task_id, status=status)

    def chunk(self, text, *, append=False, name="answer"):
        artifact = self.agent.artifact(text, name=name)
        return self.agent.tagged(
            "artifact-update", taskId=self.task_id, artifact=artifact, append=append
        )

    async def stream(self, events):
        """Sends events from a list or an async generator. Bytes are sent as they are."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(self.request)
        async for event in events if hasattr(events, "__aiter__") else _each(events):
            if not isinstance(event, bytes):
                event = b"data: %b\n\n" % json.dumps(self.agent.envelope(event)).encode()
            await response.write(event)
        return response

    def hang_up(self):
        self.request.transport.abort()
        return web.Response()


async def _each(items):
    for item in items:
        yield item


class ScriptedAgent:
    """`stop()` and `start()` make an outage; the port and the tasks stay."""

    def __init__(
        self,
        name="scripted",
        script=echo,
        *,
        description="",
        skills=(),
        version="1.0",
        streaming=False,
        path="/",
        card_path="/.well-known/agent-card.json",
        tls=None,
    ):
        self.name, self.script, self.version = name, script, version
        self.description, self.skills, self.streaming = description, list(skills), streaming
        self.path, self.card_path = path, card_path
        self.card_changes = {}  # laid over the card
        self.guard = None  # a function of each request; what it returns is the response
        self.requests = []  # every HTTP request
        self.calls = []  # every A2A call in the agent's own version
        self.tasks = {}
        self.port = 0
        self._tls = tls
        self._runner = None

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def card(self):
        skills = [s if isinstance(s, dict) else {"id": s, "name": s} for s in self.skills]
        card = {"name": self.name, "description": self.description, "skills": skills}
        card["capabilities"] = {"streaming": self.streaming}
        url = self.url + self.path
        if self.version == "1.0":
            interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            return card | {"supportedInterfaces": [interface]} | self.card_changes
        return card | {"url": url, "protocolVersion": "0.3.0"} | self.card_changes

    @property
    def sends(self):
        return self.asked("send", "stream")

    @property
    def texts(self):
        return [call.text for call in self.sends]

    def asked(self, *operations):
        return [call for call in self.calls if call.operation in operations]

    def finish(self, task_id, text=None, state="completed", *, said=None, artifacts=None):
        task = self.tasks[task_id]
        task["status"] = {"state": self._state(state)}
        if said:
            task["status"]["message"] = self.message(said)
        if text is not None:
            artifacts = [self.artifact(text, name=uuid.uuid4().hex)]
        if artifacts:
            task["artifacts"] = task.get("artifacts", []) + artifacts
        return task

    def tagged(self, kind, **fields):
        return fields if self.version == "1.0" else {"kind": kind, **fields}

    def artifact(self, *texts, name="answer"):
        return {"artifactId": name, "parts": [self.tagged("text", text=text) for text in texts]}

    def message(self, *texts):
        role = "ROLE_AGENT" if self.version == "1.0" else "agent"
        parts = self.artifact(*texts)["parts"]
        return self.tagged("message", messageId=uuid.uuid4().hex, role=role, parts=parts)

    def envelope(self, event):
        if self.version == "1.0":
            keys = {"parts": "message", "artifact": "artifactUpdate", "taskId": "statusUpdate"}
            event = {next((keys[key] for key in keys if key in event), "task"): event}
        return {"jsonrpc": "2.0", "id": 1, "result": event}

    async def start(self):
        app = web.Application(client_max_size=8 * 1024 * 1024)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        site = web.TCPSite(
            self._runner, "127.0.0.1", self.port, ssl_context=self._tls, backlog=4096
        )
        await site.start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()

    __aenter__ = start

    async def __aexit__(self, *_):
        await self.stop()

    def _state(self, state):
        return f"TASK_STATE_{state.upper()}" if self.version == "1.0" else state.replace("_", "-")

    async def _handle(self, request):
        self.requests.append(request)
        if self.guard and (response := self.guard(request)) is not None:
            return response
        if (request.method, request.path) == ("GET", self.card_path):
            return web.json_response(self.card)
        if (request.method, request.path) != ("POST", self.path):
            return web.Response(status=404)
        body = await request.read()
        rpc = json.loads(body)
        if not (operation := _OPERATIONS[self.version].get(rpc["method"])):
            return error(-32601, "Method not found")
        call = Call(self, request, body, operation, rpc["params"])
        self.calls.append(call)
        if operation in ("send", "stream"):
            return await self._run(call)
        return self._look_up(call)

    async def _run(self, call):
        call.task_id = call.message.get("taskId") or uuid.uuid4().hex
        if "taskId" in call.message:
            if call.task_id not in self.tasks:
                return error(-32001, "Task not found")
            if not self._is_open(call.task_id):
                return error(-32004, "Task is in a terminal state")
        reply = await self.script(call)
        if isinstance(reply, web.StreamResponse):
            return reply
        if isinstance(reply, str):
            reply = call.task("completed", reply)
        if call.operation == "stream":
            return await call.stream([reply])
        return web.json_response(self.envelope(reply))

    def _look_up(self, call):
        if call.operation == "list":
            found = [t for t in self.tasks.values() if t["contextId"] == call.params["contextId"]]
            result = {"tasks": [task | {"artifacts": []} for task in reversed(found)]}
        elif (task_id := call.params["id"]) not in self.tasks:
            return error(-32001, "Task not found")
        elif call.operation == "get":
            result = self.tasks[task_id]
        elif self._is_open(task_id):
            result = self.finish(task_id, state="canceled")
        else:
            return error(-32002, "Task cannot be canceled")
        return web.json_response({"jsonrpc": "2.0", "id": 1, "result": result})

    def _is_open(self, task_id):
        ended = map(self._state, ("completed", "failed", "canceled", "rejected"))
        return self.tasks[task_id]["status"]["state"] not in ended


@pytest.fixture
async def start_agent():
    async with AsyncExitStack() as stack:
        yield lambda *script, **options: stack.enter_async_context(
            ScriptedAgent("agent", *script, **options)
        )
