from contextlib import AsyncExitStack

from routebook.agents.card_shapes import parse_card
from routebook.broker.connection import NatsSettings
from routebook.client.asynchronous import open_client
from routebook.routing.registry import Registry
from routebook.schemas.agents import Agent, Card, Skill
from routebook.schemas.control import Apply
from routebook.schemas.rules import Matching
from routebook.services.system import open_system
from routebook.services.web.gateway.card import MOST_SKILLS, gateway_card, skills_of
from tests.services.web.gateway.calling import (
    CARD,
    REFUND,
    http_service,
    message,
    remark_of,
    state_of,
)
from tests.support.scripted_agent import ScriptedAgent
from tests.support.servers import fresh_namespace


async def test_the_card_has_the_callers_address_and_both_versions(web):
    card = (await web.get(CARD, headers={"Host": "localhost:1234"})).json()
    assert card["url"] == "http://localhost:1234/" and card["protocolVersion"].startswith("0.3")
    assert [(way["url"], way["protocolVersion"]) for way in card["supportedInterfaces"]] == [
        ("http://localhost:1234/", "1.0"),
        ("http://localhost:1234/", "0.3"),
        ("http://localhost:1234", "1.0"),
    ]
    assert (await web.get("/.well-known/agent.json")).json()["url"] == f"{web.url}/"
    proxied = await web.get(CARD, headers={"X-Forwarded-Proto": "https"})
    assert proxied.json()["url"].startswith("https://")


async def test_the_card_lists_what_the_default_route_reaches_now(web, book, agent):
    assert await web.skills() == {"refunds": agent.skills[0] | {"description": "Refunds"}}
    async with ScriptedAgent("plain", description="Tells the time") as plain:
        await book.add_agent("clock", plain.url, trust_domain="inside")
    await book.add_agent("twin", agent.url, skills=["audits"])
    assert set(await web.skills()) == {"refunds", "audits", "clock"}
    await book.add_route("default", trust_domain="inside")
    assert set(await web.skills()) == {"clock"}


def test_a_huge_registry_gives_a_card_that_a_routebook_can_read():
    def registry(count, words):
        def agent(name):
            skills = tuple(Skill(f"{name}-{n}", "", words, examples=(words,)) for n in range(50))
            return Agent(name=name, uri=name, url="", card=Card(skills=skills))

        return Registry(1, {f"a{n}": agent(f"a{n}") for n in range(count)})

    assert len(skills_of(registry(1000, "few words"), "0" * 12)) == MOST_SKILLS
    skills = skills_of(registry(20, "語" * 5000), "0" * 12)
    card = parse_card(gateway_card(skills, "0" * 12, "http://localhost/", needs_token=True))
    assert {skill.id for skill in card.skills} >= {f"a{n}-0" for n in range(20)}


async def settle(*pairs):
    """Has each Routebook read another's card again until none changes. Returns how often."""
    for rounds in range(6):
        applied = [await book.add_agent("peer", web.url, cost_class="low") for book, web in pairs]
        if all(each.outcome == "unchanged" for each in applied):
            return rounds
    raise AssertionError("the cards keep changing")


async def test_a_routebook_that_lists_itself_does_not_loop(web, book, agent):
    before = await web.skills()
    assert await settle((book, web)) == 1
    assert await web.skills() == before
    result = await book.ask(REFUND)  # the cheaper "peer" is tried first, and declines
    assert (result.status, result.agent, result.attempts) == ("completed", "billing", 2)
    pinned = await web.ask(metadata={"routebook": {"agent": "peer"}})
    assert state_of(pinned) == "rejected" and "come back" in remark_of(pinned)
    assert (await book.status()).decisions == 3 and len(agent.sends) == 1


async def test_two_routebooks_that_list_each_other(web, book, agent, nats_url, tmp_path):
    settings = NatsSettings(nats_url, fresh_namespace())
    async with AsyncExitStack() as stack:
        system = open_system(settings, tmp_path / "far", Apply(matcher=Matching("none")))
        await (await stack.enter_async_context(system)).ready()
        far = await stack.enter_async_context(open_client(settings))
        far_web = await stack.enter_async_context(http_service(nats_url, settings.namespace))
        await settle((far, web), (book, far_web))
        assert set(await far_web.skills()) == {"refunds"}

        for start in (web, far_web):
            assert state_of(await start.ask()) == "completed"
        assert len(agent.sends) == 2
        assert len(agent.sends[1].request.headers["Routebook-Via"].split(",")) == 2

        agent.skills = ["audits"]
        await book.add_agent("billing", agent.url)
        await settle((far, web), (book, far_web))
        assert set(await web.skills()) == set(await far_web.skills()) == {"audits"}


async def test_a_long_chain_is_cut(web, agent):
    reply = await web.rpc("SendMessage", {"Routebook-Via": "a,b,c,d,e,f,g,h"}, message=message())
    assert state_of(reply["result"]["task"]) == "rejected" and not agent.sends


async def test_the_card_can_be_cached_until_it_changes(web, book, agent):
    first = await web.get(CARD)
    assert "max-age" in first.headers["Cache-Control"]
    known = {"If-None-Match": first.headers["ETag"]}
    assert (await web.get(CARD, headers=known)).status_code == 304
    strict = (await web.get(CARD, headers=known | {"A2A-Version": "1.0"})).json()
    assert "url" not in strict and strict["skills"] == first.json()["skills"]
    await book.add_agent("twin", agent.url, skills=["audits"])
    assert (await web.get(CARD, headers=known)).status_code == 200
