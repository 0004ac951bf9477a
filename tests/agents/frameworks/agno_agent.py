"""An agno agent whose model is a stub."""

import socket

import uvicorn
from agno.agent import Agent
from agno.models.base import Model
from agno.models.response import ModelResponse
from agno.os import AgentOS

TOKENS = ["The refund ", "was sent ", "on Monday."]


class Stub(Model):
    def invoke(self, messages, **_):
        return ModelResponse(role="assistant", content="".join(TOKENS))

    async def ainvoke(self, messages, **_):
        return self.invoke(messages)

    def invoke_stream(self, messages, **_):
        return (ModelResponse(role="assistant", content=token) for token in TOKENS)

    async def ainvoke_stream(self, messages, **_):
        for response in self.invoke_stream(messages):
            yield response

    def _parse_provider_response(self, response, **_):
        return response

    def _parse_provider_response_delta(self, response):
        return response


agent = Agent(
    id="billing", name="billing", description="Refunds", model=Stub(id="stub"), telemetry=False
)
app = AgentOS(agents=[agent], a2a_interface=True, telemetry=False).get_app()
listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}/a2a/agents/billing", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
