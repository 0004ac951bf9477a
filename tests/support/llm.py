"""A local server that speaks enough of Anthropic's and OpenAI's APIs for their real SDKs."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

KEY = "key-for-the-local-server"


def pick(uri, reasoning="It suits the task best."):
    return json.dumps({"selected_uri": uri, "reasoning": reasoning})


@dataclass
class Api:
    """What one API answers, and what it has been asked."""

    text: str = "I would go with the second one."
    stop: str | None = None
    status: int = 200
    body: str | None = None  # in place of a well-formed reply
    hold: asyncio.Event | None = None  # answers only once this is set
    authorization: str = f"Bearer {KEY}"  # what that header must start with
    requests: list = field(default_factory=list)
    paths: list = field(default_factory=list)

    async def reply(self, request, well_formed):
        assert request.headers["authorization"].startswith(self.authorization)
        self.paths.append(request.path)
        self.requests.append(await request.json())
        if self.hold:
            await self.hold.wait()
        if self.status != 200:
            error = {"error": {"type": "error", "message": f"Incorrect key provided: {KEY}"}}
            return web.json_response(error, status=self.status)
        return web.json_response(text=self.body or json.dumps(well_formed))


class Llm:
    def __init__(self):
        self.url, self.anthropic, self.openai = "", Api(), Api()

    async def messages(self, request):
        message = {
            "type": "message",
            "content": [{"type": "text", "text": self.anthropic.text}],
            "stop_reason": self.anthropic.stop or "end_turn",
            "usage": {"input_tokens": 150, "output_tokens": 30},
        }
        return await self.anthropic.reply(request, message)

    async def completions(self, request):
        message = {"role": "assistant", "content": self.openai.text}
        completion = {
            "choices": [{"message": message, "finish_reason": self.openai.stop or "stop"}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 20},
        }
        return await self.openai.reply(request, completion)


async def _google_token(request):
    return web.json_response({"access_token": KEY, "expires_in": 3600})


@asynccontextmanager
async def local_llm():
    llm, app = Llm(), web.Application()
    app.router.add_post("/v1/messages", llm.messages)
    app.router.add_post("/model/{name}/invoke", llm.messages)  # Bedrock
    app.router.add_post("/projects/{rest:.*}", llm.messages)  # Vertex
    app.router.add_post("/token", _google_token)
    app.router.add_post("/v1/chat/completions", llm.completions)
    async with TestServer(app, host="127.0.0.1") as server:
        llm.url = str(server.make_url("")).rstrip("/")
        yield llm


@pytest.fixture
async def llm(monkeypatch):
    async with local_llm() as llm:
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        yield llm
