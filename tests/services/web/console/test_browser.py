"""The console in Chromium."""

import re

from playwright.async_api import expect

from tests.services.web.console.reading import MARKUP, PAGES, loaded
from tests.services.web.gateway.calling import http_service
from tests.support.office import DNS, REFUND

ODD_IDS = (
    ".",
    "..",
    "a/../b/",
    "50%2F+ &id=x#?",
    "注文 🧾",
    " ",
    "line\nbreak\0",
    MARKUP,
    "é" * 200,
)


async def test_a_morning_at_the_keyboard(office, web, page):
    await page.goto(str(web.base_url))
    await expect(page.get_by_text("No task has come yet.")).to_be_visible()
    await office.book.pause("network")
    await office.book.publish(DNS, id="dns")
    rows = page.locator(".tasks tbody tr")
    await expect(rows).to_contain_text(["open"])

    await page.keyboard.press("/")
    await page.keyboard.type("dns")
    await office.book.ask(REFUND, id="refund")
    await expect(rows).to_contain_text(["completed", DNS])
    await expect(page.get_by_label("Words")).to_have_value("dns")
    async with page.expect_navigation():
        await page.keyboard.press("Enter")
    await expect(rows).to_have_count(1)

    await page.keyboard.press("j")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("heading", level=1)).to_have_text("dns")
    await office.book.resume("network")
    await expect(page.locator(".timeline")).to_contain_text("Finished: completed")
    bar = page.locator(".won .composite")
    whole, part = [await bar.locator(shape).bounding_box() for shape in ("svg", "rect")]
    score = (await office.book.explain("dns")).attempts[0].decision.scores[0].composite
    assert abs(part["width"] / whole["width"] - score) < 0.01
    await page.get_by_role("link", name="Replay").click()
    await expect(page.get_by_role("status")).to_contain_text("1 matched, 0 diverged")

    await page.get_by_role("link", name="Try").click()
    await page.wait_for_url("**/try")  # and for its scripts, without which the form is a new page
    await page.get_by_role("textbox").fill("I was charged twice")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("status")).to_contain_text("It would go to billing")
    assert "charged" not in page.url
    for earlier in ("replay=1$", r"task\?id=dns$", "q=dns"):
        await page.go_back()
        await page.wait_for_url(re.compile(earlier))
    await expect(page.get_by_role("link", name="dns")).to_be_focused()


async def test_it_pauses_and_notices_an_outage(office, nats_url, namespace, page):
    live = page.locator("#live")
    async with http_service(nats_url, namespace) as web:
        await page.goto(str(web.base_url))
        await page.keyboard.press("p")
        await expect(live).to_have_text("Paused")
        await office.book.ask(REFUND, id="unseen")
        await live.click()
        await expect(page.get_by_role("link", name="unseen")).to_be_visible()
    await expect(live).to_have_text("Offline")
    await expect(page.locator("#offline")).to_contain_text("This page is as it was at")
    await expect(page.get_by_role("link", name="unseen")).to_be_visible()


async def test_odd_ids_have_pages_and_text_stays_text(office, web, page):
    for task_id in ODD_IDS:
        await office.book.ask(f"{REFUND} {MARKUP}", id=task_id, conversation=MARKUP)
    await loaded(web)
    await page.set_viewport_size({"width": 360, "height": 700})
    for number in range(len(ODD_IDS)):
        await page.goto(str(web.base_url))
        await expect(page.locator("td.text").first).to_contain_text(MARKUP)
        await page.locator("[data-row]").nth(number).click()
        await expect(page.locator(".prose")).to_have_text([f"{REFUND} {MARKUP}"] * 2)
        asked_for = await page.evaluate("new URLSearchParams(location.search).get('id')")
        assert asked_for == ODD_IDS[-1 - number]
        assert await page.locator("img").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    await page.get_by_role("link", name="Try").click()
    await page.get_by_role("textbox").fill(MARKUP)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("status")).to_be_visible()
    await expect(page.get_by_role("textbox")).to_have_value(MARKUP)


async def test_each_page_fits_a_phone_and_follows_the_theme(office, web, page):
    await office.book.ask(REFUND)
    await page.set_viewport_size({"width": 360, "height": 700})
    for path in (*PAGES, "/agent?name=billing"):
        await page.goto(str(web.base_url.join(path)))
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
    papers = []
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        colour = await page.evaluate("getComputedStyle(document.body).backgroundColor")
        papers.append(int(colour[4:].split(",")[0]))
    assert papers[0] > 200 > 50 > papers[1]
