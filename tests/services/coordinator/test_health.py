"""How often a coordinator fetches a card, and when a changed one becomes a revision."""

import itertools
import socket

import pytest
from aiohttp import web

from routebook.agents import cards
from routebook.agents.checkup import check_agents
from routebook.services.coordinator.inputs import card_watcher
from routebook.services.coordinator.inputs.card_watcher import Schedule
from tests.agents.calling import at
from tests.support.waiting import eventually


@pytest.fixture
async def book(start_system, monkeypatch):
    for name in ("_POLL_S", "_RETRY_S", "_REFRESH_S", "_SPACING_S", "_LONGEST_REFRESH_S"):
        monkeypatch.setattr(card_watcher, name, 0.01)
    return await start_system()


async def test_a_card_that_changes_at_every_fetch_makes_no_revision(book, start_agent):
    agent, counter = await start_agent(skills=["dns"]), itertools.count()
    agent.guard = lambda request: web.json_response(
        agent.card | {"description": str(next(counter))}
    )
    await book.add_agent("agent", agent.url)
    first = (await book.status()).revision
    await eventually(lambda: len(agent.requests) > 10)
    assert (await book.status()).revision == first

    async def revised():
        return (await book.status()).revision == first + 1

    agent.skills.append("dhcp")
    await eventually(revised)


async def test_the_coordinator_and_the_check_give_a_card_the_same_time(book, monkeypatch):
    monkeypatch.setattr(cards, "FETCH_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        await book.add_agent("mute", url)
        (listed,), (checkup,) = await book.agents(), await check_agents([at(url)])
    assert listed.problem == checkup.problem
    assert "within 0.1 s" in listed.problem


async def test_a_card_is_kept_for_its_max_age(book, start_agent):
    cached, plain = await start_agent(), await start_agent()
    headers = {"Cache-Control": "max-age=600"}
    cached.guard = lambda request: web.json_response(cached.card, headers=headers)
    await book.add_agent("cached", cached.url)
    await book.add_agent("plain", plain.url)
    await eventually(lambda: len(plain.requests) > 5)
    assert len(cached.requests) == 1


def test_a_card_that_keeps_changing_ends_at_one_revision_a_day():
    schedule, days = Schedule(0), []
    for now in range(0, 5 * 86_400, 15):
        if now >= schedule.held_until:
            schedule.revised(now)
            days.append(now // 86_400)
    assert [days.count(day) for day in range(5)] == [13, 1, 1, 1, 1]
    schedule.unchanged(schedule.held_until + 3601)
    schedule.revised(0)
    assert schedule.held_until == 15


def test_an_unchanged_card_is_fetched_less_and_less_often():
    schedule, waits = Schedule(0), []
    for _ in range(6):
        schedule.unchanged(0)
        waits.append(schedule.refresh_s)
    assert waits == [30, 60, 120, 240, 300, 300]
