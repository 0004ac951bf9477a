"""Runs `routebook archive` while faults strike, kills it now and then, and resends archived ids."""

import asyncio
import random
import time
from collections import Counter
from itertools import islice

from bench.faults.site import ROUTEBOOK
from routebook.store.archive.files import Archive, read_manifest
from routebook.store.archive.locations import open_location

# The command may fail while NATS or the leader is away. After the last segment, the leader can
# take most of an hour to overwrite messages.
_PATIENCE_S = 3600  # without a new segment
_RETRY_S = 2
_RESENT = 20  # after each run


class Archiver:
    def __init__(self, site, load, seed=0, age_s=10):
        self._site, self._load, self._random = site, load, random.Random(seed)
        self._command = site.archiving
        self._command.words = [*ROUTEBOOK, "archive", str(site.archive), "--with-content"]
        self._command.words += ["--before", f"{age_s}s", "--nats", site.settings.url]
        self.runs = Counter()  # by how they ended

    async def archive(self):
        """Run the command, kill it at some point, and run it again until it has finished."""
        await self._run(self._random.choice((self._after_a_while, self._after_a_new_file))())
        files, grown_at = self._segment_files(), time.monotonic()
        while not await self._run(lambda: False):
            if len(now := self._segment_files()) > len(files):
                files, grown_at = now, time.monotonic()
            assert time.monotonic() < grown_at + _PATIENCE_S, self._command.output[-300:]
            await asyncio.sleep(_RETRY_S)

    def _after_a_while(self):
        kill_at = time.monotonic() + self._random.uniform(1, 10)
        return lambda: time.monotonic() > kill_at

    def _after_a_new_file(self):
        before = self._segment_files()
        return lambda: self._segment_files() - before

    def _segment_files(self):
        return set(self._site.archive.glob("0*"))

    async def _run(self, is_to_be_killed):
        command = self._command
        command.launch()
        try:
            while not command.has_ended and not is_to_be_killed():
                await asyncio.sleep(0.05)
        finally:
            command.kill()
            status = command.process.returncode
            self.runs["killed" if status < 0 else "failed" if status else "finished"] += 1
        assert "Traceback" not in command.output, command.output[-1000:]
        await self.resend()
        return status == 0

    async def resend(self):
        location = open_location(self._site.archive)
        manifest = self._site.archive.is_dir() and read_manifest(location)
        segments = manifest.segments if manifest else []
        for segment in self._random.sample(segments, len(segments)):  # some hold no task
            items = islice(Archive(location, [segment]).items(segment), 100 * _RESENT)
            ids = sorted({item.task for item, _ in items if item.task in self._load.accepted})
            if chosen := self._random.sample(ids, min(len(ids), _RESENT)):
                await asyncio.gather(*map(self._load.resend, chosen))
                return
