"""A page must not say what is untrue, or has become so."""

import html
import re
from datetime import UTC, datetime

from aiohttp import web as aioweb
from playwright.async_api import expect

from tests.services.web.console.reading import PAGES, listed, loaded, words
from tests.services.web.gateway.calling import http_service
from tests.support.office import DNS, REFUND
from tests.support.waiting import eventually


async def test_every_page_says_that_nothing_is_routed(desk, bus, web):
    await desk.publish(bus)
    for _ in range(2):
        await bus.publish(bus.names.tasks(), b'{"text": "Anyone?"}')
    await loaded(web)
    for path in PAGES:
        text = words((await web.get(path)).text)
        assert "Nothing is being routed: no coordinator answers. 2 tasks wait." in text, path
        assert "No task has come yet" not in text


async def test_every_bar_and_row_lists_exactly_its_tasks(story, nats_url):
    async with http_service(nats_url, story.namespace) as web:
        await loaded(web)
        address = "?since=2026-01-01 09:00:00.050&until=2026-01-01 09:01"
        page = (await web.get(f"/traffic{address}")).text + (await web.get("/quality")).text
        bars = re.findall(r'<a tabindex="-1" href="(.*?)"><title>.*?: (.*?)</title>', page)
        rows = re.findall(
            r'<th scope="row"><a class="\w*" href="(.*?)">.*?"number">(\d+)', page, re.S
        )
        assert len(bars) > 5 and len(rows) > 10
        for href, counts in dict([*bars, *rows]).items():
            tasks = listed((await web.get(html.unescape(href))).text)
            if "tokens=" in href:
                assert "tie" in tasks and "plain" not in tasks
            else:
                assert len(tasks) == sum(map(int, re.findall(r"\d+", counts))), href


async def test_erased_text_leaves_a_paused_page_and_the_search(office, web, page):
    await office.book.ask(f"{REFUND} for my medical bill", id="private", conversation="doctor")
    await office.book.ask(REFUND, id="other")
    await loaded(web)
    for query in ("q=medical+refunds", "conversation=doctor"):
        assert listed((await web.get(f"/?{query}")).text) == ["private"]
    await page.goto(web.url)
    await page.keyboard.press("p")
    task = await page.context.browser.new_page()
    await task.goto(f"{web.url}/task?id=private")
    for tab in (page, task):
        await expect(tab.locator("main")).to_contain_text("medical")
    await office.book.erase("private")
    for tab in (page, task):
        await expect(tab.locator("main")).not_to_contain_text(re.compile("medical|doctor"))
    for query in ("q=medical", "conversation=doctor"):
        assert listed((await web.get(f"/?{query}")).text) == []


async def test_a_failing_agent_is_not_up_and_a_waiting_task_says_why(office, web):
    async def refuse(call):
        return aioweb.Response(status=401)

    office.billing.script = refuse
    await office.book.ask(REFUND, id="refused")
    await office.book.pause("network")
    await office.book.publish({"text": DNS, "parts": [{"data": {"host": "a.test"}}]}, id="waits")

    async def page_with(path, expected):
        text = words((await web.get(path)).text)
        return expected in text and text

    waits = await eventually(lambda: page_with("/task?id=waits", "Still open: network is paused"))
    assert '"host": "a.test"' in waits
    assert "Agents up 0 of 2" in await eventually(lambda: page_with("/agents", "401"))
    billing = await page_with("/agent?name=billing", "I was charged twice")
    assert "refused" in billing.partition("Recent failures")[2]


async def test_archived_tasks_leave_the_index_of_words(office, nats_url, namespace, tmp_path):
    await office.book.ask(f"{REFUND} for a zebra", id="old")
    async with http_service(nats_url, namespace) as web:
        await loaded(web)
        assert listed((await web.get("/?q=zebra")).text) == ["old"]
        await office.book.archive(tmp_path / "archive", before=datetime.now(UTC), drop_content=True)

        async def says_where_they_went():
            return "Every task so far has been archived" in (await web.get("/")).text

        await eventually(says_where_they_went)
        await office.book.ask(f"{REFUND} for another zebra", id="new")

        async def finds_only_the_new_one():
            return listed((await web.get("/?q=zebra")).text) == ["new"]

        await eventually(finds_only_the_new_one)
        page = (await web.get("/task?id=old")).text
        assert ("archived" in page, ">Receipt</button>" in page) == (True, True)
        assert not [
            each for each in ("zebra", "none yet", "has no text", "feedback") if each in page
        ]
