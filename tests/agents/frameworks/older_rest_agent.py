"""An a2a-sdk 0.3 agent with only HTTP+JSON, and its card where Vertex Agent Engine has it."""

import socket

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2ARESTFastAPIApplication
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, Part, TextPart
from a2a.utils import new_task


class Billing(AgentExecutor):
    async def execute(self, context, event_queue):
        text, parts = context.get_user_input(), context.message.parts
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if not context.current_task:
            await event_queue.enqueue_event(new_task(context.message))
        if text == "raise":
            await task.failed(task.new_agent_message(parts))
        elif text == "ask":
            await task.requires_input(task.new_agent_message(parts), final=True)
        else:
            answer = [Part(TextPart(text="The refund was sent on Monday."))]
            await task.add_artifact(parts if text == "echo" else answer)
            await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


listener = socket.create_server(("127.0.0.1", 0))
url = f"http://127.0.0.1:{listener.getsockname()[1]}/a2a"
card = AgentCard(
    name="billing",
    description="Refunds",
    version="1",
    url=url,
    preferredTransport="HTTP+JSON",
    supportsAuthenticatedExtendedCard=True,
    capabilities={"streaming": True},
    defaultInputModes=["text"],
    defaultOutputModes=["text"],
    skills=[],
)
handler = DefaultRequestHandler(Billing(), InMemoryTaskStore())
app = A2ARESTFastAPIApplication(card, handler).build(rpc_url="/a2a")
print(f"{url}/v1/card", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
