"""Writes a long log into NATS, by driving the coordinator's state machine.

python -m bench.audit_log NATS_URL KEYS_FOLDER DECISIONS
"""

import asyncio
import json
import random
import sys
from pathlib import Path

from msgspec.structs import replace

from bench.audit import task_id
from routebook.broker.connection import NatsSettings, open_bus
from routebook.broker.streams import declare
from routebook.matching.matcher import Matcher
from routebook.schemas.agents import Skill
from routebook.schemas.control import Apply
from routebook.schemas.dispatch import Heartbeat
from routebook.schemas.rules import Matching
from routebook.services.coordinator.effects.snapshots import EVERY_EVENTS
from routebook.store.keys import Keys
from tests.replay.scribe import Scribe
from tests.replay.story import agent

TOPICS = "invoices parcels passwords routers printers payroll contracts laptops visas meetings"
VERBS = ("Check", "Fix", "Cancel", "Renew", "Explain")
TASKS_PER_BATCH = 20
EVENTS_PER_TASK = 4


def twenty_agents():
    """Two for each topic, at different prices, so that each decision scores two."""
    for topic in TOPICS.split():
        skill = Skill(topic, examples=tuple(f"{verb} my {topic}" for verb in VERBS))
        yield agent(f"{topic}-basic", f"Basic help with {topic}", skill, cost_class="low")
        yield agent(f"{topic}-quick", f"Quick help with {topic}", skill, latency_class="low")


async def write_log(url, keys, decisions):
    # A coordinator does not call an idle agent whose card came from a file, and these do not exist.
    agents = tuple(replace(each, card_file="card.json") for each in twenty_agents())
    texts = [f"Please {verb} the {topic} today" for topic in TOPICS.split() for verb in VERBS]
    fits = Matcher(agents).match_many(texts, [None] * len(texts))
    matches, chance = dict(zip(texts, fits, strict=True)), random.Random(0)
    scribe = Scribe(Keys(keys, "routebook"), "routebook", lambda text, _: matches[text])
    scribe.step(Apply(agents, matcher=Matching("none")))
    scribe.join("dispatcher")
    async with open_bus(NatsSettings(url)) as bus:
        await declare(bus, 1)
        for first in range(0, decisions, TASKS_PER_BATCH):
            if first and first % (EVERY_EVENTS // EVENTS_PER_TASK) == 0:
                scribe.snapshot()
            if first % 1000 == 0:
                scribe.sign()
                scribe.forget()
                await scribe.publish(bus)
            scribe.now += 10
            scribe.step(Heartbeat("dispatcher", 1000))
            ids = [task_id(number) for number in range(first, first + TASKS_PER_BATCH)]
            for each in ids:
                scribe.send(each, chance.choice(texts))
            for each in ids:
                scribe.finish(each, "failed" if chance.random() < 0.03 else "completed")
            scribe.commit()
        await scribe.publish(bus)
        await end_with_a_duplicate(scribe, bus)


async def end_with_a_duplicate(scribe, bus):
    """A coordinator knows its task stream by the time of the last message that the log has read."""
    data = json.dumps({"id": task_id(0), "text": "Once more"}).encode()
    stored = await bus.get(bus.names.task_stream, await bus.publish(bus.names.tasks(), data))
    scribe.now = stored.time_ms
    scribe.send_bytes(task_id(0), data)
    scribe.outbox.clear()
    scribe.sign()
    await scribe.publish(bus)


if __name__ == "__main__":
    asyncio.run(write_log(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])))
