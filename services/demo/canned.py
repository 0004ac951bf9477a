"""An a2a-sdk agent that gives one answer to everything, and says so."""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import uvicorn
from a2a.helpers import new_task, new_text_part
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, TaskState
from starlette.applications import Starlette

from routebook.services.web.embedded import EmbeddedServer

CANNED = "(A canned answer from a demo agent: nothing was really checked.)"


@dataclass(frozen=True)
class CannedAgent(AgentExecutor):
    name: str
    description: str
    skills: Sequence[AgentSkill]
    answer: str

    def card(self, url: str) -> AgentCard:
        return AgentCard(
            name=self.name,
            description=self.description,
            version="1.0.0",
            supported_interfaces=[
                AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
            ],
            capabilities=AgentCapabilities(streaming=True),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=self.skills,
        )

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = _updater(context, event_queue)
        await event_queue.enqueue_event(
            new_task(task.task_id, task.context_id, TaskState.TASK_STATE_WORKING)
        )
        await task.add_artifact([new_text_part(f"{self.answer}\n{CANNED}")], name="findings")
        await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        await _updater(context, event_queue).cancel()


def _updater(context: RequestContext, event_queue: EventQueue) -> TaskUpdater:
    assert context.task_id and context.context_id
    return TaskUpdater(event_queue, context.task_id, context.context_id)


@asynccontextmanager
async def serve(agent: CannedAgent, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator[str]:
    """Yields the agent's URL. Port 0 takes a free port."""
    with socket.create_server((host, port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{host}:{listener.getsockname()[1]}"
        card = agent.card(url)
        handler = DefaultRequestHandler(agent, InMemoryTaskStore(), card)
        app = Starlette(routes=create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/"))
        server = EmbeddedServer(uvicorn.Config(app, log_config=None, lifespan="off"))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield url
        finally:
            server.should_exit = True
            await serving
            await handler.aclose()
