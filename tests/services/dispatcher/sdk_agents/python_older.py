"""The same agents on a2a-sdk 0.2 or 0.3."""

import asyncio
import socket

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2AStarletteApplication
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, Part, TaskState, TextPart
from a2a.utils import new_agent_text_message, new_task
from starlette.applications import Starlette
from starlette.routing import Mount

ENDINGS = {"ask": "input-required", "fail": "failed", "reject": "rejected"}


def parts(text):
    return [Part(TextPart(text=text))]


class Obedient(AgentExecutor):
    async def execute(self, context, event_queue):
        text = context.get_user_input()
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if text == "message":
            await event_queue.enqueue_event(new_agent_text_message("bare"))
            return
        if not context.current_task:
            await event_queue.enqueue_event(new_task(context.message))
        if text == "slowly":
            await asyncio.sleep(0.2)
        await task.start_work()
        if text in ENDINGS:
            said = task.new_agent_message(parts(f"I {text}"))
            await task.update_status(TaskState(ENDINGS[text]), said, final=True)
        elif text == "wait":
            await asyncio.Event().wait()
        elif text == "chunks":
            await task.add_artifact(parts("Hel"), artifact_id="a")
            await task.add_artifact(parts("lo"), artifact_id="a", append=True)
            await task.complete()
        else:
            await task.add_artifact(context.message.parts)
            await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def mount(path, streaming):
    card = AgentCard(
        name="obedient",
        description="",
        version="1",
        url="http://localhost:1/",
        capabilities={"streaming": streaming},
        defaultInputModes=["text"],
        defaultOutputModes=["text"],
        skills=[],
    )
    handler = DefaultRequestHandler(Obedient(), InMemoryTaskStore())
    return Mount(path, A2AStarletteApplication(card, handler).build())


app = Starlette(routes=[mount("/poll", False), mount("/stream", True)])
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
