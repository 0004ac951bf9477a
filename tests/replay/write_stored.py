"""Writes the stored audit file, which every later version must replay and verify.

    uv run python -m tests.replay.write_stored

Run it only for a new format, and keep the files of released formats.
"""

import asyncio
import tempfile
from pathlib import Path

import msgspec

from routebook.broker.connection import NatsSettings, open_bus
from routebook.broker.streams import declare
from routebook.replay.export import export
from routebook.replay.sources import LiveLog
from routebook.schemas.events import LOG_FORMAT
from routebook.services.local_server import local_server
from routebook.store.keys import Keys
from tests.replay.scribe import Scribe
from tests.replay.story import tell

STORED = Path(__file__).parents[1] / "stored"


async def write_story(url, namespace, keys_folder, folder):
    """Leaves the story in NATS, and in the folder as two exports and a checkpoint."""
    scribe = Scribe(Keys(keys_folder, namespace), namespace)
    checkpoint = tell(scribe)
    async with open_bus(NatsSettings(url, namespace)) as bus, scribe.giving_keys(bus):
        await declare(bus, 1)
        await scribe.publish(bus)
        await export(LiveLog(bus), folder / "log.jsonl")
        await export(LiveLog(bus), folder / "with-content.jsonl", with_content=True)
    (folder / "checkpoint.json").write_bytes(msgspec.json.encode(checkpoint) + b"\n")
    return scribe, checkpoint


if __name__ == "__main__":
    (target := STORED / f"format-{LOG_FORMAT}").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, local_server(Path(scratch)) as server:
        asyncio.run(write_story(server.url, "routebook", Path(scratch, "keys"), target))
