import pytest

from tests.services.web.gateway.calling import BILLING, http_service
from tests.support.scripted_agent import ScriptedAgent
from tests.support.system import agents_toml


@pytest.fixture
async def agent():
    async with ScriptedAgent("billing", streaming=True, **BILLING) as agent:
        yield agent


@pytest.fixture
async def book(agent, start_system):
    book = await start_system(agents_toml({"billing": agent.url}))
    yield book
    for task_id in agent.tasks:  # or the dispatcher would wait for them
        agent.finish(task_id)


@pytest.fixture
async def web(book, nats_url, namespace):
    async with http_service(nats_url, namespace) as caller:
        yield caller
