import pytest

from routebook.agents.client import AgentClient
from routebook.agents.session import open_session
from routebook.schemas.agents import Endpoint
from tests.services.dispatcher.conftest import desk

__all__ = ["desk"]


@pytest.fixture
async def client_for():
    """Makes an `AgentClient` from the fields of an `Endpoint`."""
    async with open_session() as session:
        yield lambda url, **fields: AgentClient(session, Endpoint(url, **fields))
