"""No input is known to make the matcher raise, so these tests make it."""

import asyncio

from routebook.matching.matcher import Matcher
from tests.support.rig import REFUND


async def test_a_text_that_breaks_the_matcher_ends_only_its_own_task(rig, monkeypatch):
    match_many = Matcher.match_many

    def fragile(matcher, texts, allowed):
        if "poison" in texts:
            raise FloatingPointError
        return match_many(matcher, texts, allowed)

    monkeypatch.setattr(Matcher, "match_many", fragile)
    await rig.coordinator()
    await rig.dispatcher()
    results = await asyncio.gather(*map(rig.book.ask, (REFUND, "poison", REFUND)))
    assert [result.status for result in results] == ["completed", "undeliverable", "completed"]
    assert results[1].error.code == "matcher_failed"


async def test_a_card_that_breaks_the_matcher_can_be_revised_away(rig, monkeypatch):
    learn = Matcher.__init__

    def fragile(matcher, agents, *rest):
        if any("poison" in agent.examples for agent in agents):
            raise FloatingPointError
        learn(matcher, agents, *rest)

    monkeypatch.setattr(Matcher, "__init__", fragile)
    await rig.coordinator('examples = ["poison"]')
    await rig.dispatcher()
    assert (await rig.book.ask(REFUND)).error.code == "matcher_failed"
    await rig.book.apply(rig.config())
    assert (await rig.book.ask(REFUND)).status == "completed"
