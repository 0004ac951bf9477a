"""The pages over HTTP, on a running system and on the stored story."""

import asyncio

import pytest

from routebook.store.task_index import TaskIndex
from tests.replay import story as told
from tests.services.web.console.reading import PAGES, listed, loaded, words
from tests.services.web.gateway.calling import http_service
from tests.support.office import DNS, REFUND
from tests.support.waiting import eventually


@pytest.fixture
async def past(story, nats_url):
    """The console of a log that was written before it started, with no coordinator."""
    async with http_service(nats_url, story.namespace) as web:
        await loaded(web)
        yield web


async def test_every_task_of_the_story_has_a_page_that_replays(past, story):
    ids = listed((await past.get("/")).text)
    assert ids == [name for name in reversed(story.scribe.state.used) if name != "stray"]
    for task_id in [*ids, "stray"]:
        response = await past.get("/task", params={"id": task_id, "replay": 1})
        assert response.status_code == 200
        assert "notice good" in response.text
        assert "notice bad" not in response.text


async def test_a_task_page_tells_why(past):
    tie = words((await past.get("/task?id=tie")).text)
    for expected in (told.REFUND, told.WORDS, "premium chosen", "passed over by the tiebreaker"):
        assert expected in tie
    assert "Finished: completed" in tie
    assert "Attempt 2" in words((await past.get("/task?id=declined")).text)


async def test_search_traffic_and_revisions(past):
    assert listed((await past.get("/?route=careful&agent=premium")).text) == ["tie"]
    asking = await past.get("/?id=turn-&status=input_required")
    assert listed(asking.text) == ["turn-2", "turn-1"]
    assert "No task matches" in (await past.get("/?until=2025-12-31")).text
    traffic = words((await past.get("/traffic")).text)
    assert "settled by the LLM 1 tiebreaker failed 1" in traffic
    assert "input 310 output 24" in traffic
    revisions = words((await past.get("/revisions")).text)
    assert revisions.index("Revision 4") < revisions.index("Revision 1")
    assert "changed agent premium cost_class high medium" in revisions
    assert "removed agent shipping-2" in revisions


@pytest.mark.parametrize(
    ("path", "status", "mend"),
    [
        ("/?since=yesterdayish", 400, "use a duration"),
        ("/traffic?since=1h&until=2h", 400, "no time lies between"),
        ("/?until=noon", 400, '"until": "noon" is not a time'),
        ("/?colour=red", 400, 'cannot filter by "colour"'),
        ("/?status=done", 400, "use one of open, completed"),
        ("/agent?name=biling", 404, "billing"),
        ("/?before=²", 400, "not a whole number"),
        ("/revisions?before=-1", 400, "not a whole number"),
        ("/task", 400, "id is empty"),
        ("/task?id=" + "x" * 201, 400, "at most 200"),
        ("/task?id=never-sent", 404, "no task with the id"),
        ("/agents", 503, "routebook up"),
        ("/?since=1066-10-14&until=9999-12-31", 200, "still-open"),
        ("/traffic?since=9999-01-01", 200, "none in this time"),
        ("/traffic?until=1066-10-14", 200, "none in this time"),
        ("/?id=%00%ff", 200, "No task matches"),
    ],
)
async def test_a_wrong_address_gets_a_page_that_says_so(past, path, status, mend):
    response = await past.get(path)
    assert response.status_code == status
    assert mend in words(response.text)
    assert "default-src 'none'" in response.headers["content-security-policy"]


async def test_pages_work_while_the_index_is_being_built(
    bus, desk, nats_url, namespace, monkeypatch
):
    for number in range(60):
        desk.run(f"task-{number}", told.REFUND)
    desk.snapshot()
    await desk.publish(bus)
    go_on, catch_up = asyncio.Event(), TaskIndex.catch_up

    async def held(index, *arguments):
        await go_on.wait()
        await catch_up(index, *arguments)

    monkeypatch.setattr(TaskIndex, "catch_up", held)
    async with http_service(nats_url, namespace) as web:
        assert "Still loading older history" in (await web.get("/traffic")).text
        assert "Finished: completed" in (await web.get("/task?id=task-0")).text
        go_on.set()
        await loaded(web)
        assert "1\N{EN DASH}50 of 60 tasks" in words((await web.get("/")).text)


async def test_it_starts_before_any_coordinator_has(web, start_system):
    assert (await web.get("/")).status_code == 200
    await (await start_system()).ask("Anyone there?", id="first")
    await loaded(web)
    assert listed((await web.get("/")).text) == ["first"]


async def test_erased_content_is_on_no_page(office, web):
    await office.book.ask(f"{REFUND} for my medical bill", id="private", conversation="medical")
    paths = ("/", "/task?id=private", "/task?id=private&replay=1")
    await loaded(web)
    for path in paths:
        response = await web.get(path)
        assert "medical" in response.text
        assert response.headers["cache-control"] == "no-store"
    await office.book.erase("private")
    for path in paths:
        text = words((await web.get(path)).text)
        assert "medical" not in text
        assert "erased" in text and "billing" in text


async def test_agents_show_health_and_backlog(office, web):
    await office.book.pause("network")
    await office.book.publish(DNS)

    async def has_backlog():
        text = words((await web.get("/agents")).text)
        return f"network {office.network.url} paused 0 of 16 1 " in text and text

    text = await eventually(has_backlog)
    assert "Agents up 1 of 2" in text
    assert text.index("network") < text.index("billing")


async def test_it_changes_nothing(office, web, bus):
    await office.book.ask(REFUND, id="one")
    names = bus.names
    streams = (names.task_stream, names.decision_stream, names.result_stream, names.note_stream)
    for path in (*PAGES, "/task?id=one&replay=1"):
        assert (await web.get(path)).status_code == 200
    assert "It would go to network" in words((await web.post("/try", data={"text": DNS})).text)
    assert [await bus.last_sequence(stream) for stream in streams] == [1, 1, 1, 0]
    assert (office.network.texts, (await office.book.status()).decisions) == ([], 1)
