"""Checks that each archived segment's state, labels and open messages follow from its log.

Only the unsigned manifest holds their digests, yet `explain` finds a task by the labels and starts
from the state, and the list of open messages says why content is not in the segment.
"""

import asyncio
from typing import get_args

from routebook.replay.archived_log import ArchivedLog
from routebook.replay.log_scan import LogScan, Watchers
from routebook.replay.sources import places_in
from routebook.routing.state import encode_state
from routebook.schemas.events import Event, Finished
from routebook.store.archive.files import DamagedSegment, is_among
from routebook.store.archive.format import LABELS, OPEN, STATE, Segment, label_hash, labels_of
from routebook.store.archive.open_tasks import OpenTasks


class SegmentCheck:
    def __init__(self, scan: LogScan, log: ArchivedLog) -> None:
        self._scan, self._log = scan, log
        self._end = log.archive.segments[-1].last
        self._labels: set[str] = set()  # of the segment that is being read
        self._open = OpenTasks(scan.state)
        scan.after_page.append(self._after_page)

    @property
    def watchers(self) -> Watchers:
        return dict.fromkeys(get_args(Event), self._on_event)

    def _on_event(self, event: Event) -> None:
        if self._scan.position <= self._end:
            self._labels.update(labels_of(event))
            self._open.keep(event)
            if isinstance(event, Finished):
                self._open.end(event)

    async def _after_page(self) -> None:
        """Check a segment once it has been read. No page spans two segments."""
        scan = self._scan
        segment = self._log.segment_at(scan.position)
        if scan.position != segment.last:
            return
        labels, self._labels = self._labels, set()
        if scan.has_problems:  # a damaged log gives another state
            return
        state, hashes = await self._read(segment, STATE), await self._read(segment, LABELS)
        if state is not None and state != encode_state(scan.state):
            self._report(segment, STATE)
        if hashes is not None and not all(is_among(label_hash(each), hashes) for each in labels):
            self._report(segment, LABELS)
        if await self._log.staying_after(segment) != places_in(self._open):
            self._report(segment, OPEN)

    async def _read(self, segment: Segment, suffix: str) -> bytes | None:
        try:
            return await asyncio.to_thread(self._log.archive.read, segment, suffix)
        except DamagedSegment:  # `check_other_files` names it
            return None

    def _report(self, segment: Segment, suffix: str) -> None:
        fault = "has been altered: it does not follow from the log"
        error = DamagedSegment(self._log.archive.location, segment.file(suffix), fault)
        self._scan.report(str(error), segment.first)
