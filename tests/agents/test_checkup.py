"""`agents --check` fails for an agent whose tasks would, and says why."""

import pytest
from aiohttp import web

from routebook.agents.checkup import check_agents
from tests.agents.calling import at
from tests.support.scripted_agent import error


async def check(agent, **settings):
    (checkup,) = await check_agents([at(agent.url, **settings)])
    assert agent.sends == []
    return checkup


def answering_calls(agent, reply):
    agent.guard = lambda request: reply() if request.method == "POST" else None
    return agent


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda: error(-32008, "Task needs the payments extension"), "payments extension"),
        (lambda: error(-32501, "Resource not found"), "Resource not found"),
        (lambda: error(-32603, "Resource not found", 500), "Resource not found"),
        (lambda: web.Response(status=500), "HTTP 500"),
        (lambda: web.Response(status=503), "HTTP 503"),
    ],
)
async def test_an_agent_that_fails_every_call_fails(start_agent, reply, cause):
    checkup = await check(answering_calls(await start_agent(skills=["dns"]), reply))
    assert not checkup.ok
    assert cause in checkup.problem


@pytest.mark.parametrize("code", [-32004, -32601])
async def test_an_agent_that_only_keeps_no_tasks_passes(start_agent, code):
    checkup = await check(answering_calls(await start_agent(skills=["dns"]), lambda: error(code)))
    assert checkup.ok
    assert "cannot be asked about a task" in checkup.notes[0]


@pytest.mark.parametrize("required", [False, True])
async def test_a_required_extension_fails(start_agent, required):
    agent = await start_agent(skills=["dns"])
    agent.card_changes = {"capabilities": {"extensions": [{"uri": "urn:x", "required": required}]}}
    assert ("extension urn:x" in ((await check(agent)).problem or "")) == required


@pytest.mark.parametrize(
    ("description", "settings", "is_told"),
    [
        ("An AI agent exposed as an A2A agent.", {}, True),
        ("A helpful assistant", {}, True),
        ("", {}, True),
        ("An AI agent exposed as an A2A agent.", {"examples": ("Refund me",)}, False),
        ("An agent for refunds", {}, False),
        ("返金", {}, False),
    ],
)
async def test_a_card_that_says_nothing_gets_advice(start_agent, description, settings, is_told):
    checkup = await check(await start_agent(description=description), **settings)
    assert any("nothing can be routed" in note for note in checkup.notes) == is_told
