"""`routebook report`, on the story's file and on a running system."""

import json
import re
from contextlib import nullcontext

import msgspec
import pytest
from playwright.async_api import expect

from routebook.replay.sources import open_file
from routebook.services.web.console import report
from tests.replay import story as told
from tests.replay.forging import edited, rechained, sealed
from tests.replay.test_commands import routebook
from tests.services.web.console.reading import MARKUP, words
from tests.support.office import DNS, REFUND
from tests.support.system import agents_toml, write_config


async def written(path):
    with open_file(path) as source:
        found = await report.audit(source, lambda _: nullcontext())
    return found, report.page(found, origin=path.name, other_name=None, with_content=False)


async def test_an_outsider_reads_the_file_in_a_browser(story, page, tmp_path):
    output, kept = tmp_path / "audit.html", tmp_path / "checkpoint.json"
    kept.write_bytes(msgspec.json.encode(story.checkpoint))
    said = await routebook("report", output, "--from", story.full, "--checkpoint", kept, "--json")
    assert json.loads(said)["ok"]
    text, decisions = words(output.read_text()), story.scribe.state.decisions
    for answer in (
        "passed over by the tiebreaker",
        "by finance Close the second shipping desk",
        f"{decisions} matched, 0 diverged",
        "The log is verified: signed by the trusted key",
        "None was given to try.",
    ):
        assert answer in text
    for content in (told.WORDS, "Zebra", "The work one", "ticket-7"):
        assert content not in text

    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(output.as_uri())
    await expect(page.locator(".story")).to_have_count(11)  # one for each method
    await expect(page.locator(".chart.tall > svg")).to_have_css("height", "168px")
    await expect(page.get_by_role("alert")).to_have_count(0)
    assert await page.locator("script, link, [src]").count() == 0
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def test_the_live_system_with_content_and_a_what_if(office, tmp_path):
    await office.book.ask(f"{DNS} {MARKUP}", id=MARKUP)
    await office.book.ask(f"{REFUND} for my medical bill", id="private")
    await office.book.erase("private")
    output = tmp_path / "audit.html"
    fewer = write_config(tmp_path / "fewer.toml", agents_toml({"billing": office.billing.url}))
    options = ("--what-if", fewer, "--task", MARKUP, "--task", "private", "--with-content")
    await routebook("report", output, *options)
    html = output.read_text()
    assert f"{DNS} {MARKUP}" in words(html)
    assert "network no agent 1" in words(html)
    assert "<img" not in html and "medical" not in html
    assert output.stat().st_mode & 0o077 == 0


async def test_a_forged_decision_is_shown(story, page, tmp_path):
    def redirect(event, _):
        event["choice"]["agent"] = "shipping"

    forged, _ = edited(story.batches, "Decided", "plain", redirect)
    (file := tmp_path / "forged.jsonl").write_bytes(sealed(rechained(forged), story.namespace))
    await routebook("report", output := tmp_path / "audit.html", "--from", file, status=1)
    text = words(output.read_text())
    assert "The log is not sound" in text
    assert "Task plain diverged" in text
    assert "selected_agent: logged shipping, recomputed billing" in text
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(output.as_uri())
    banner = page.get_by_role("alert")
    await expect(banner).to_contain_text("Do not rely on this log. It is not sound")
    await expect(banner).to_contain_text(re.compile(r"left out\.\s+\d+ decisions do not follow"))
    await expect(banner).to_be_in_viewport(ratio=1)


async def test_a_what_if_that_needs_the_text_says_that_none_could_be_judged(office, page, tmp_path):
    await office.book.ask(DNS)
    await routebook("export", file := tmp_path / "audit.jsonl")
    card = {"name": "parcels", "description": "Tracks parcels and late deliveries."}
    (tmp_path / "parcels.json").write_text(json.dumps(card))
    agents = agents_toml({"billing": office.billing.url, "network": office.network.url})
    parcels = f'[agents.parcels]\nurl = "{office.billing.url}"\ncard = "parcels.json"\n'
    more = write_config(tmp_path / "more.toml", f"{agents}\n{parcels}")
    await routebook("report", output := tmp_path / "audit.html", "--from", file, "--what-if", more)
    await page.goto(output.as_uri())
    summary = page.locator(".answers tr", has_text="another configuration")
    await expect(summary).to_contain_text("Of 1 past task, none could be judged.")
    await expect(summary).to_contain_text("without matching the text again")


@pytest.mark.parametrize("number", [-(10**18), 2**63 - 1, 10**50])
@pytest.mark.parametrize("kind", ["Received", "Decided", "Finished", "Revised"])
async def test_an_absurd_time_still_gives_a_page(story, tmp_path, kind, number):
    forged, _ = edited(story.batches, kind, None, lambda event, _: event.update(at=number))
    (file := tmp_path / "forged.jsonl").write_bytes(sealed(forged, story.namespace))
    found, html = await written(file)
    assert not found.ok
    assert "The log is not sound" in html


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.99])
async def test_a_file_that_is_cut_off_gives_a_page(story, tmp_path, kept):
    data = story.plain.read_bytes()
    (file := tmp_path / "cut.jsonl").write_bytes(data[: int(len(data) * kept)])
    assert "cut off" in (await written(file))[1]


async def test_mistakes_cost_nothing(story, tmp_path):
    (file := tmp_path / "audit.jsonl").write_bytes(before := story.plain.read_bytes())
    output = tmp_path / "audit.html"
    assert "give an audit file with --from" in await routebook("report", file, status=2)
    for option, cause in (("--with-content", "holds no content"), ("--task=who", "no task with")):
        assert cause in await routebook("report", output, "--from", file, option, status=2)
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], before)
    for _ in range(2):
        await routebook("report", output, "--from", file)
