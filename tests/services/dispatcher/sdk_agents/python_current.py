"""Agents on a2a-sdk 1.x, one under each path. Prints its port. The text says what to do."""

import asyncio
import socket

import uvicorn
from a2a.helpers import new_task, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, TaskState
from starlette.applications import Starlette
from starlette.routing import Mount


class Obedient(AgentExecutor):
    async def execute(self, context, event_queue):
        text = context.get_user_input()
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if text == "message":
            await event_queue.enqueue_event(new_text_message("bare"))
            return
        if not context.current_task:
            state, history = TaskState.TASK_STATE_SUBMITTED, [context.message]
            await event_queue.enqueue_event(
                new_task(task.task_id, task.context_id, state, history=history)
            )
        if text == "slowly":  # reacts to a follow-up only after a silence
            await asyncio.sleep(0.2)
        await task.start_work()
        endings = {"ask": task.requires_input, "fail": task.failed, "reject": task.reject}
        if text in endings:
            await endings[text](task.new_agent_message([new_text_part(f"I {text}")]))
        elif text == "wait":
            await asyncio.Event().wait()
        elif text == "raise":
            raise RuntimeError("boom")
        elif text == "chunks":
            await task.add_artifact([new_text_part("Hel")], artifact_id="a")
            await task.add_artifact([new_text_part("lo")], artifact_id="a", append=True)
            await task.complete()
        else:
            await task.add_artifact(list(context.message.parts))
            await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def mount(path, binding, streaming):
    interface = AgentInterface(
        url=f"http://0.0.0.0:1{path}/", protocol_binding=binding, protocol_version="1.0"
    )
    card = AgentCard(
        name="obedient",
        supported_interfaces=[interface],
        capabilities=AgentCapabilities(streaming=streaming),
    )
    handler = DefaultRequestHandler(Obedient(), InMemoryTaskStore(), card)
    rpc = binding == "JSONRPC"
    routes = create_jsonrpc_routes(handler, "/") if rpc else create_rest_routes(handler)
    return Mount(path, routes=create_agent_card_routes(card) + routes)


app = Starlette(
    routes=[
        mount("/poll", "JSONRPC", False),
        mount("/stream", "JSONRPC", True),
        mount("/rest-poll", "HTTP+JSON", False),
        mount("/rest-stream", "HTTP+JSON", True),
    ]
)
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
