"""No input is known to make the matcher raise, so these tests make it."""

import asyncio
import threading

from routebook.matching.matcher import Matcher
from routebook.matching.models import ModelUnavailable, load_models
from routebook.schemas.limits import MIB
from routebook.services.coordinator.inputs import model_loader
from tests.support.rig import REFUND
from tests.support.waiting import eventually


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


async def test_a_build_that_fails_once_is_tried_again(rig, monkeypatch):
    learn, faults = Matcher.__init__, [MemoryError]

    def fragile(matcher, agents, *rest):
        if agents and faults:
            raise faults.pop()
        learn(matcher, agents, *rest)

    monkeypatch.setattr(Matcher, "__init__", fragile)
    await rig.coordinator()
    await rig.dispatcher()
    assert ((await rig.book.ask(REFUND)).status, faults) == ("completed", [])


async def test_a_download_holds_up_only_the_tasks_that_need_it_and_is_tried_again(rig, monkeypatch):
    may_end, downloads, lines = threading.Event(), [], []

    def load(settings, download=True, progress=None):
        if not download:
            raise ModelUnavailable("it is not on the disk")
        downloads.append(settings)
        progress("the model", 20 * MIB, 50 * MIB)
        may_end.wait()
        if len(downloads) == 1:
            raise ModelUnavailable("the hub is down")
        return load_models(settings)

    async def matcher():
        return (await rig.book.status()).matcher

    monkeypatch.setattr(model_loader, "load_models", load)
    try:
        toml = '[routes.default]\nfallback = "billing"\n[matcher]\nmodel = "default"'
        await rig.coordinator(toml, notify=lines.append)
        await rig.dispatcher()
        unclear = await rig.book.publish("I want my money back")
        assert (await rig.book.ask(REFUND)).status == "completed"
        assert (await rig.book.status()).decisions == 1
        words_alone = await matcher()
    finally:
        may_end.set()
    assert (await rig.book.result(unclear)).status == "completed"

    async def has_model():
        return await matcher() != words_alone

    await eventually(has_model)
    assert lines[0] == "fetching the model: 40% of 50 MiB"
    assert lines[1].startswith("the hub is down; routing on words alone")
