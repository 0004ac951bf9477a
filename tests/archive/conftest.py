import asyncio
import gzip
import json
from datetime import UTC, datetime

import pytest

from routebook.replay.archived_log import open_archive
from routebook.replay.recompute import replay
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.store.states import load_state
from tests.support.rig import REFUND
from tests.support.waiting import eventually


class Desk:
    """A running rig, with an archive folder."""

    def __init__(self, rig):
        self.rig, self.bus, self.book, self.folder = rig, rig.bus, rig.book, rig.folder / "archive"

    async def start(self, toml="", **options):
        self.coordinator = await self.rig.coordinator(toml, **options)

    async def restart(self, **options):
        await self.coordinator.crash()
        await self.start(**options)

    async def ask(self, *task_ids, **fields):
        results = await asyncio.gather(
            *(self.book.ask(f"{REFUND} secret-{each}.", id=each, **fields) for each in task_ids)
        )
        await self.until(lambda state: not state.tasks.keys() & set(task_ids))
        return results

    async def until(self, condition):
        """Wait until the logged state meets the condition."""

        async def is_met():
            return condition(await load_state(self.bus))

        await eventually(is_met)

    async def until_no_task_is_stored(self):
        async def is_wiped():
            return not (await self.stored(self.bus.names.task_stream))["messages"]

        await eventually(is_wiped)

    async def archive(self, to=None, *, with_content=True):
        await asyncio.sleep(0.002)  # times have a resolution of one millisecond
        return await self.book.archive(
            to or self.folder,
            before=datetime.now(UTC),
            with_content=with_content,
            drop_content=not with_content,
        )

    def archived_text(self):
        return "".join(gzip.decompress(p.read_bytes()).decode() for p in self.files("content.gz"))

    def files(self, ending):
        return sorted(self.folder.glob(f"*.{ending}"))

    async def stored(self, stream):
        return (await self.bus.info(stream))["state"]

    async def assert_sound(self, decisions=None):
        """The joined log and the archive alone verify and replay, and nothing needs repair."""
        for source in (lambda: LiveLog(self.bus), lambda: open_archive(self.folder)):
            assert (await verify(source())).problems == []
            assert (await replay(source())).ok
        assert decisions in (None, (await replay(LiveLog(self.bus))).checked)
        assert (await self.book.repair(self.rig.folder / "keys")).findings == []
        segments = json.loads((self.folder / "manifest.json").read_text())["segments"]
        assert {path.name.split(".")[0] for path in self.folder.glob("0*")} == {
            each["name"] for each in segments
        }


@pytest.fixture
async def desk(rig):
    desk = Desk(rig)
    await desk.start(snapshot_every_events=10)
    await rig.dispatcher()
    return desk
