"""A Strands agent whose model is a stub, in both of the ways in which Strands streams."""

import socket

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from strands import Agent
from strands.models import Model
from strands.multiagent.a2a import A2AServer


class Stub(Model):
    def update_config(self, **_):
        pass

    def get_config(self):
        return {}

    def structured_output(self, *_, **__):
        raise NotImplementedError

    async def stream(self, messages, *_, **__):
        if messages[-1]["content"][0]["text"] == "raise":
            raise RuntimeError("429 rate limit exceeded")
        yield {"messageStart": {"role": "assistant"}}
        for token in ("The refund ", "was sent ", "on Monday."):
            yield {"contentBlockDelta": {"delta": {"text": token}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn"}}


def make_agent(context_id):
    return Agent(Stub(), name="billing", description="Refunds", callback_handler=None)


def mount(path, **options):
    server = A2AServer(agent_factory=make_agent, port=port, **options)
    return Mount(path, server.to_starlette_app())


listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
app = Starlette(routes=[mount("/chunks", enable_a2a_compliant_streaming=True), mount("/statuses")])
print(f"http://127.0.0.1:{port}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
