import pytest

from routebook.services.dispatcher import agent_call, following
from tests.services.dispatcher.desk import Desk


@pytest.fixture
async def desk(bus):
    async with Desk(bus).open() as opened:
        yield opened


@pytest.fixture(params=["1.0", "0.3"])
def version(request):
    return request.param


@pytest.fixture
def impatient(monkeypatch):
    """Shortens the waits that end in giving up."""
    monkeypatch.setattr(agent_call, "_SEARCH_PAUSES_S", (0, 0.01))
    monkeypatch.setattr(agent_call, "_RESEND_PAUSES_S", (0.01, 0.01, 0.01))
    monkeypatch.setattr("routebook.agents.send_gate._HOLD_S", 0.01)
    monkeypatch.setattr(following, "_LOST_S", 0.01)
    monkeypatch.setattr(following, "_SAME_QUESTION_S", 0.01)
