"""A google-adk agent whose model is a stub that thinks before it answers."""

import socket

import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai.types import Content, Part


class Stub(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        if llm_request.contents[-1].parts[0].text == "raise":
            raise RuntimeError("429 rate limit exceeded")
        thought = Part(text="I should look this up.", thought=True)
        answer = Part(text="The refund was sent on Monday.")
        yield LlmResponse(content=Content(role="model", parts=[thought, answer]))


listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
agent = LlmAgent(name="billing", description="Refunds", model=Stub(model="stub"))
app = to_a2a(agent, host="127.0.0.1", port=port)
print(f"http://127.0.0.1:{port}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
