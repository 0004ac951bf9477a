"""Foreign messages on the log's subject are skipped. Damage and newer formats never are."""

import json
import runpy
from pathlib import Path

import pytest

from routebook.broker.streams import declare
from routebook.replay.export import export
from routebook.replay.sources import LiveLog, open_file
from routebook.replay.verify import verify
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.errors import DamagedLog
from routebook.store.batches import BrokenChain, Chain, encode_batch
from routebook.store.reader import read_log
from routebook.store.states import catch_up, load_state, nearest_state
from routebook.store.writer import append
from tests.replay.conftest import story
from tests.replay.forging import dump, find
from tests.support.rig import REFUND
from tests.support.waiting import eventually

__all__ = ["story"]

verify_as_outsider = runpy.run_path(str(Path(__file__).parents[2] / "examples/verify_audit.py"))[
    "verify"
]


def strays_after(last):
    """Messages that do not continue the chain whose last batch is `last`."""
    batch = json.loads(last)
    return [
        b"",
        b"hello\n\xff",
        b"[" * 10_000,
        last,
        dump(batch | {"position": batch["position"] + 1}),
        dump(batch | {"position": batch["position"] + 9, "format": 99}),
        encode_batch(batch["position"] + 1, "0" * 64, "stranger", []),
    ]


async def publish_strays(rig):
    last = [message async for _, message in read_log(rig.bus, Chain())][-1]
    for stray in (strays := strays_after(last.data)):
        await rig.bus.publish(rig.names.log, stray)
    return len(strays)


async def test_everything_goes_on_past_foreign_messages(rig, tmp_path, caplog):
    leader = await rig.coordinator(snapshot_every_events=3)
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="before")
    strays = await publish_strays(rig)
    await rig.book.ask(REFUND, id="after")
    assert len(await rig.events(events.LeaderChanged)) == 1
    assert "it is not a batch of the log" in caplog.text

    async def snapshot_past_the_strays():
        _, chain = await nearest_state(rig.bus)
        return chain.sequence == chain.position + strays

    await eventually(snapshot_past_the_strays)
    await leader.crash()
    strays += await publish_strays(rig)
    await rig.coordinator()
    await rig.book.erase("before")
    assert (await rig.book.explain("after")).ok
    assert (await rig.book.replay()).matched == 2
    report = await verify(LiveLog(rig.bus))
    assert report.problems == []
    assert f"Skipped {strays} foreign messages" in report.caveats[0]
    for with_content in (False, True):
        await export(LiveLog(rig.bus), path := tmp_path / "audit", with_content=with_content)
        verify_as_outsider(path)
        with open_file(path) as file:
            assert (await verify(file)).ok


async def publish_log(bus, batches):
    await declare(bus, 1)
    for batch in batches:
        await bus.publish(bus.names.log, batch)


def altered(batch):
    return batch.replace(b'"at":1', b'"at":2', 1)


DAMAGE = {
    "altered": lambda b: [*b[:5], altered(b[5]), *b[6:]],
    "missing": lambda b: b[:5] + b[6:],
    "garbled": lambda b: [*b[:5], b[5][:50], *b[6:]],
    "swapped": lambda b: [*b[:-2], b[-1], b[-2]],
    "beginning missing": lambda b: b[1:],
    "altered before the last signature": lambda b: [*b[:-2], altered(b[-2]), b[-1]],
    "missing before the last signature": lambda b: [*b[:-2], b[-1]],
    "missing, among junk": lambda b: [*b[:5], b"junk", b[6], b"junk", b[7]],
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_is_never_skipped(bus, story, damage):
    await publish_log(bus, DAMAGE[damage](story.batches))
    with pytest.raises(BrokenChain):
        await load_state(bus)


async def test_one_batch_after_a_gap_in_the_stream_is_damage(bus, story):
    await bus.api(f"STREAM.DELETE.{bus.names.log_stream}")  # it refuses to delete messages
    await bus.api(
        f"STREAM.CREATE.{bus.names.log_stream}",
        {"name": bus.names.log_stream, "subjects": [bus.names.log]},
    )
    await publish_log(bus, story.batches[:6])
    await bus.api(f"STREAM.MSG.DELETE.{bus.names.log_stream}", {"seq": 5})
    with pytest.raises(BrokenChain):
        await load_state(bus)


async def test_one_append_that_does_not_follow_is_damage(bus, story):
    await publish_log(bus, story.batches[:5])
    await append(bus, Chain(5, "0" * 64, 5), "leader", [])
    with pytest.raises(BrokenChain):
        await load_state(bus)


def _newer_rules(event, _):
    event["settings"].setdefault("rules", {})["version"] = 99


NEWER = {
    "log format": ("LogOpened", lambda event, _: event.update(format=99)),
    "rules version": ("Revised", _newer_rules),
    "event": ("Finished", lambda event, _: event.update(type="Teleported")),
    "field of an event": ("Received", lambda event, _: event.update(limit=1)),
    "field of a request": ("Received", lambda event, _: event["request"].update(limit=1)),
    "field of a skill": (
        "AgentRegistered",
        lambda event, _: event["agent"]["card"]["skills"][0].update(limit=1),
    ),
}


@pytest.mark.parametrize("what", NEWER)
async def test_what_a_newer_routebook_wrote_stops_a_service(rig, story, what):
    kind, change = NEWER[what]
    _, batch, event = find(story.batches, kind)
    change(event, batch["events"])
    await (await rig.coordinator()).crash()
    await catch_up(rig.bus, State(), chain := Chain())
    await append(rig.bus, chain, "newer", [dump(event)])
    with pytest.raises(DamagedLog, match="upgrade Routebook"):
        await rig.coordinator()


@pytest.mark.parametrize("fields", [{"format": 99}, {"limit": 1}, {"format": 99, "events": {}}])
async def test_a_newer_batch_stops_a_service(rig, fields):
    await (await rig.coordinator()).crash()
    state, chain = await nearest_state(rig.bus)
    await catch_up(rig.bus, state, chain)
    batch = json.loads(encode_batch(chain.position + 1, chain.head, "newer", []))
    await rig.bus.publish(rig.names.log, dump(batch | fields))
    with pytest.raises(DamagedLog, match="upgrade Routebook"):
        await rig.coordinator()
