"""The review queue and its actions, for the owner and for the users of an access file."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from playwright.async_api import expect

from routebook.broker.owner import password_file
from routebook.services.web.address import HttpSettings
from routebook.services.web.host import Host
from tests.services.web.console.reading import listed, loaded, words
from tests.services.web.gateway.calling import http_service
from tests.support.llm import pick
from tests.support.office import DNS, REFUND

MIXED = "Packet loss charged twice"


async def make_everything_unsure(office):
    await office.book.add_route("default", min_confidence=1.0)


@asynccontextmanager
async def reverse_proxy(url):
    """Forwards from another port, and rewrites the Host header as nginx does by default."""
    target = urlsplit(url)

    async def copy(reader, writer, host=None):
        try:
            while data := await reader.read(65536):
                writer.write(re.sub(rb"(?m)^Host: .*\r$", host, data) if host else data)
        finally:
            writer.close()

    async def serve(reader, writer):
        answers, requests = await asyncio.open_connection(target.hostname, target.port)
        host = f"Host: {target.netloc}\r".encode()
        both = copy(reader, requests, host), copy(answers, writer)
        await asyncio.gather(*both, return_exceptions=True)

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    server.close()


async def test_the_owner_works_the_queue_by_keyboard(office, web, page):
    book = office.book
    await make_everything_unsure(office)
    await book.ask(MIXED, id="guessed")
    await book.add_agent("billing", approval=True)
    for task_id in ("first", "second", "third"):
        await book.publish(REFUND, id=task_id)
    await loaded(web)
    await page.goto(f"{web.url}/review")
    rows = page.locator("[data-row]")
    await expect(rows).to_have_text(["first", "second", "third", "guessed"])

    await rows.first.focus()
    await page.keyboard.press("a")
    await expect(page.get_by_role("dialog")).to_be_visible()
    await page.keyboard.type(password_file("127.0.0.1", web.base_url.port).read_text() + "\n")
    await expect(page.get_by_role("link", name="second")).to_be_focused()
    await page.keyboard.press("d")
    await expect(page.get_by_role("link", name="third")).to_be_focused()
    await page.keyboard.type("onetwork\n")
    await expect(page.get_by_role("link", name="guessed")).to_be_focused()
    await page.keyboard.press("1")
    await expect(page.get_by_text("Nothing waits for a review.")).to_be_visible()

    results = [await book.result(task_id) for task_id in ("first", "second", "third")]
    assert [(each.status, each.agent) for each in results] == [
        ("completed", "billing"),
        ("denied", None),
        ("completed", "network"),
    ]
    assert listed((await web.get("/?certainty=corrected")).text) == ["third", "guessed"]
    assert "Corrected 50.0%" in words((await web.get("/quality")).text)
    assert re.search(r"network \d 2 ", words((await web.get("/agent?name=billing")).text))


async def test_nobody_else_can_act(office, web):
    await office.book.add_agent("billing", approval=True)
    await office.book.publish(REFUND, id="held")
    key = password_file("127.0.0.1", web.base_url.port)
    await loaded(web)
    assert key.stat().st_mode & 0o077 == 0
    assert key.read_text() not in (await web.get("/review")).text
    form = {"id": "held", "verb": "deny"}
    for fields, headers in (
        ({}, {}),
        ({"key": "a guess"}, {}),
        ({"key": key.read_text()}, {"Sec-Fetch-Site": "same-site"}),
        ({"key": key.read_text()}, {"Origin": "http://127.0.0.1:1"}),
    ):
        assert (await web.post("/act", data=form | fields, headers=headers)).status_code == 403
    assert (await web.get("/act", params=form)).status_code == 405
    assert (await office.book.review()).total == 1
    assert (await web.post("/act", data=form | {"key": key.read_text()})).status_code == 200
    assert (await office.book.result("held")).status == "denied"
    too_late = form | {"key": key.read_text(), "verb": "approve", "agent": "billing"}
    assert (await web.post("/act", data=too_late)).status_code == 409


async def test_an_llms_choice_is_corrected_with_a_token_behind_a_proxy(
    llm, office, nats_url, namespace, page
):
    llm.anthropic.text = pick("routebook://billing", "It is about money.")
    tiebreaker = {"model": "claude-sonnet-4-6", "base_url": llm.url}
    await office.book.add_route("default", min_confidence=1.0, tiebreaker=tiebreaker)
    await office.book.ask(MIXED, id="asked")
    host = Host(HttpSettings(token="the token"))
    async with http_service(nats_url, namespace, host) as web, reverse_proxy(web.url) as url:
        assert (await web.get("/review")).status_code == 401
        await page.set_extra_http_headers({"Authorization": "Bearer the token"})
        await page.goto(f"{url}/task?id=asked")
        why = page.locator("#why")
        await expect(why).to_contain_text(re.compile("An LLM was asked .* and picked billing"))
        await expect(why).to_contain_text("It is about money.")
        await page.get_by_label("Another agent").fill("network")
        await page.get_by_label("and run it there").check()
        await page.get_by_role("button", name="Correct").click()
        await expect(why).to_contain_text("Feedback says that it belongs with network.")
        await expect(page.locator(".related")).to_contain_text("asked-retry-")
        async with page.expect_download() as download:
            await page.get_by_role("button", name="Receipt").click()
        receipt = (await (await download.value).path()).read_text()
        assert json.loads(receipt.splitlines()[0])["task"] == "asked"
        assert MIXED not in receipt
        await page.goto(f"{url}/quality")
        await expect(page.locator(".legend").last).to_contain_text("input 150")


async def test_the_reason_names_the_skill_and_the_example(office, web):
    await office.book.ask("My zebra printer jams", id="taught", agent="billing")
    await office.book.feedback("taught", "network", teach=True)
    await office.book.ask("The zebra printer jams again", id="alike")
    await office.book.ask(DNS, id="plain")
    await loaded(web)
    plain = words((await web.get("/task?id=plain")).text)
    assert 'The request matched the skill "faults" of network' in plain
    assert plain.index("The router was sure") < plain.index("Composite")
    assert "“ My zebra printer jams ”, taught by feedback" in words(
        (await web.get("/task?id=alike")).text
    )
    explanation = await office.book.explain("alike")
    assert explanation.attempts[0].example.task_id == "taught"
    assert "zebra" not in repr(explanation.attempts[0].decision) + repr(
        explanation.attempts[0].reason
    )
    assert "routebook feedback alike --agent NAME --teach" in explanation.remedy
    await office.book.erase("taught")
    assert "My zebra" not in (await web.get("/task?id=alike")).text
