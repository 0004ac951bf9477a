"""The leader's part in archiving: it logs each segment, clears NATS, and erases in the archive.

`routebook archive` writes the segments. Only the run that was opened last may add one.
"""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from functools import partial
from typing import TypeVar

from routebook.broker.bus import retry_forever
from routebook.broker.trimming import trim_log
from routebook.schemas import control, events
from routebook.schemas.clock import HOUR_MS, SECOND_MS, now_ms
from routebook.schemas.errors import InvalidInput, Refused, RoutebookError
from routebook.schemas.tasks import salvage_conversation
from routebook.services.coordinator.effects.publisher import DecisionPublisher
from routebook.services.coordinator.leader import Leader
from routebook.store.archive.baseline import (
    ArchiveBucket,
    Baseline,
    Mark,
    decode_baseline,
    read_mark,
    write_mark,
)
from routebook.store.archive.clearing import clear_caches, delete_content, purge_content
from routebook.store.archive.files import EXPIRED, Archive
from routebook.store.archive.format import CONTENT, INVALID_TASKS, MANIFEST, task_label
from routebook.store.archive.locations import OVERRIDE, ArchiveUnreachable, logged_location
from routebook.store.batches import hash_of

T = TypeVar("T")

logger = logging.getLogger("routebook")


class ErasureIncomplete(Refused):
    """The archive kept an erasure from being complete. `task_ids` were logged as erased."""

    def __init__(self, faults: list[str], task_ids: Collection[str] = (), duplicates: int = 0):
        first, *others = dict.fromkeys(faults)
        self.task_ids, self.is_partial = task_ids, bool(task_ids or duplicates)
        outcome = "the erasure is incomplete" if self.is_partial else "nothing was done"
        more = f" (and {len(others):,} more)" if others else ""
        super().__init__(
            f"{outcome}, because {first}{more}; restore the file from a backup, or let the "
            "coordinator read and write it, and try again"
        )


class Archiver:
    def __init__(self, leader: Leader, decisions: DecisionPublisher) -> None:
        self._leader, self._bus, self._state = leader, leader.bus, leader.state
        self._decisions = decisions
        self._lock = asyncio.Lock()  # held while the archive or its baseline changes
        self._run = ""
        self._to_erase: dict[str, set[int] | None] = {}  # None: all of the task's content
        self._faults: dict[str, str] = {}  # by task; the pass that takes `_to_erase` fills it
        self._expired_at = self._expired_tasks = 0

    # The control verbs

    async def open(self, request: control.OpenArchive) -> control.OpenedArchive:
        async with self._lock:
            self._run = run = secrets.token_hex(4)
            before = min(request.before, now_ms())
            opened = events.ArchiveOpened(now_ms(), request.location, before, request.with_content)
            self._leader.submit(opened)
            try:
                await self._in_archive(_check_manifest)
            except RoutebookError as error:
                return control.OpenedArchive(run, self._state.archive.baseline, str(error))
            return control.OpenedArchive(run, self._state.archive.baseline)

    async def add(self, request: control.AddSegment) -> control.AddedSegment:
        """Log a segment that has been written and verified. Nothing leaves NATS yet."""
        async with self._lock:
            archive, digest = self._state.archive, hash_of(request.baseline)
            if archive.baseline == digest:
                return control.AddedSegment(accepted=True)
            if request.run != self._run or not request.baseline:
                return control.AddedSegment(accepted=bool(self._run) and request.run == self._run)
            baseline = await self._checked_baseline(request)
            for data in (request.summary, request.baseline):
                await retry_forever(partial(ArchiveBucket(self._bus).put, data))
            self._leader.submit(baseline.segments[-1].event(digest, now_ms()))
            self._expired_at = 0
            await self._leader.committed()
            return control.AddedSegment(accepted=True)

    async def clear(self, _: object = None) -> control.Command:
        """Remove from NATS all that is logged as archived."""
        async with self._lock:
            await self._leader.committed()
            if self._state.archive.position:
                await retry_forever(self._clear)
        return control.Command()

    async def resume(self) -> None:
        """Finish what an earlier leader had begun to remove."""
        if (await retry_forever(partial(read_mark, self._bus))).position > self._cleared:
            await self.clear()

    # Erasure

    def may_hold(self, task_id: str) -> bool:
        """Whether the archive, or a run's unfinished segment, may have content of the task."""
        before = self._state.archive.content_before
        row = self._leader.index.find(task_id) if before else None
        return bool(before) and (row is None or row.at < before)

    async def relatives_of(self, task_ids: list[str], faults: list[str]) -> list[str]:
        """Return the other archived parents and children of these tasks.

        Raises `Refused` if their erasure needs the archive, and cannot reach it.
        """
        old = list(filter(self._is_old, task_ids))
        if not ((self._state.archive.position and old) or any(map(self.may_hold, task_ids))):
            return []
        labels = set(map(task_label, old))
        arrivals = await self.search(lambda archive: archive.arrivals(labels), faults)
        family = [(e.task, e.parent) for e in arrivals if isinstance(e, events.Received)]
        return sorted({name for pair in family for name in pair if name} - set(task_ids))

    async def turns_of(self, conversation: str, digest: str, faults: list[str]) -> list[str]:
        """Return a conversation's archived tasks. The log holds no field of an invalid one."""

        def find(archive: Archive) -> Iterator[str]:
            invalid = {each.task for each in archive.arrivals({INVALID_TASKS})}
            yield from (each.task for each in archive.arrivals({digest}))
            for item in archive.items_of(invalid) if invalid else ():
                is_message = item.content == "task"
                if is_message and salvage_conversation(item.task, item.data) == conversation:
                    yield item.task

        return await self.search(find, faults) if self._state.archive.position else []

    async def search(
        self, job: Callable[[Archive], Iterable[T]], faults: list[str] | None
    ) -> list[T]:
        """Return what a blocking job finds in each segment, and add its failures to `faults`.

        Raises `Refused` if the archive cannot be reached or, without `faults`, at any failure.
        """
        found: list[T] = []
        try:
            if faults is None:
                return await self._in_reached(lambda archive: list(job(archive)))
            faults += await self._in_reached(
                lambda archive: archive.search_each(lambda segment: found.extend(job(segment)))
            )
        except RoutebookError as error:
            raise Refused(
                f"nothing was done, because {error}; let the coordinator read and write the "
                f"archive (set {OVERRIDE} if it is elsewhere on its machine), and try again"
            ) from None
        return found

    async def check_erasable(
        self, task_ids: Iterable[str], *, if_unsure: bool = False
    ) -> dict[str, str]:
        """Return, for each task that cannot be erased in the archive now, the cause."""
        if not (held := list(filter(self.may_hold, task_ids))):
            return {}
        try:
            return await self._in_reached(lambda a: a.check_erasable(held, if_unsure=if_unsure))
        except (RoutebookError, OSError) as error:
            return dict.fromkeys(held, str(error))

    async def erase(self, task_id: str, only: Collection[int] | None = None) -> str | None:
        """Erase the task's content in the archive, or `only` those task messages.

        Return the cause if some of it may be left.
        """
        if self._cleared < self._state.archive.position and self._is_old(task_id):
            await self.resume()  # the index may no longer know where the task's messages are
        if not self.may_hold(task_id):
            return None
        earlier, faults = self._to_erase.get(task_id, set()), self._faults
        self._to_erase[task_id] = None if only is None or earlier is None else {*earlier, *only}
        await asyncio.sleep(0)  # so that calls which are made together share one pass
        async with self._lock:
            if faults is self._faults:
                await self._erase_pending()
        return faults.get(task_id)

    async def expire(self, kept_ms: int) -> int:
        """Apply content_retention to the archive, at most an hour or a tenth of it late.

        Return the sequence up to which all archived tasks have expired, or 0 if it was not due.
        """
        now = now_ms()
        is_due = now - self._expired_at >= min(HOUR_MS, max(kept_ms // 10, SECOND_MS))
        if not (is_due and self._state.archive.position) or self._lock.locked():
            return 0
        self._expired_at, self._expired_tasks = now, 0
        async with self._lock:
            await self._try(partial(self._expire, now - kept_ms))
        return self._expired_tasks

    @property
    def _cleared(self) -> int:
        return self._state.archive.cleared

    def _is_old(self, task_id: str) -> bool:
        """Whether the task arrived before the archive's end."""
        return (self._leader.index.sequence_of(task_id) or 0) <= self._state.archive.tasks_read

    async def _checked_baseline(self, request: control.AddSegment) -> Baseline:
        try:
            baseline = decode_baseline(request.baseline)
            segment, _ = baseline.segments[-1], baseline.start()
        except (ValueError, IndexError, RecursionError) as error:
            raise InvalidInput(f"the baseline cannot be read ({error})") from None
        last = await self._bus.get(self._bus.names.log_stream, max(1, baseline.sequence))
        follows = segment.first == self._state.archive.position + 1
        if not (follows and last and hash_of(last.data) == segment.head):
            raise Refused(f"the segment {segment.name} does not continue this log's archive")
        return baseline

    async def _clear(self) -> None:
        bus, leader, archive = self._bus, self._leader, self._state.archive
        baseline = await ArchiveBucket(bus).baseline(archive.baseline)
        chain = baseline.chain()
        mark = Mark(chain.position, chain.head, chain.sequence, archive.baseline, archive.location)
        await self._decisions.published(self._state.decisions)
        if await read_mark(bus) != mark:
            await write_mark(bus, mark)
        await leader.index.take_archived(bus)
        remains = await purge_content(bus, baseline)
        async with leader.log.paused():
            await trim_log(bus, baseline.sequence)
        await delete_content(bus, baseline, archive.cleared, remains)  # this can take minutes
        await clear_caches(bus, baseline, archive.baseline)
        if archive.cleared < baseline.position:
            leader.submit(events.ArchiveCleared(now_ms(), baseline.position))

    async def _erase_pending(self) -> None:
        """Erase the pending content, and restart any run, which may have read it already."""
        pending, faults = self._to_erase, self._faults
        self._to_erase, self._faults, self._run = {}, {}, ""

        def erase(archive: Archive) -> dict[str, str]:
            _delete_leftover_content(archive)
            return archive.erase(pending)

        left = dict.fromkeys(pending, "the coordinator was interrupted")
        try:
            left = await retry_forever(partial(self._in_reached, erase))
        except (RoutebookError, OSError) as error:
            left = dict.fromkeys(pending, str(error))
        finally:
            faults.update(left)
        for cause, tasks in Counter(left.values()).items():
            logger.warning("cannot erase %d task(s) in the archive yet: %s", tasks, cause)

    async def _expire(self, until_ms: int) -> None:
        archive = await self._in_archive(lambda archive: archive)
        expired = [each.tasks_read for each in archive.segments if each.last_at <= until_ms]
        self._expired_tasks = max(expired, default=0)
        if not self._state.archive.content_before:
            return
        sizes = await asyncio.to_thread(archive.location.sizes)
        due = [
            segment
            for segment in archive.segments
            if segment.with_content
            and segment.first_at <= until_ms
            and sizes.get(segment.file(CONTENT)) != len(EXPIRED)
        ]
        if due:
            await asyncio.to_thread(_check_manifest, archive)
            self._leader.submit(events.ArchiveExpired(now_ms(), until_ms))
            await self._leader.committed()
        for segment in due:
            await self._try(partial(asyncio.to_thread, archive.expire, segment, until_ms))

    async def _try(self, job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        except (RoutebookError, OSError) as error:
            logger.warning("cannot erase content in the archive yet: %s", error)

    async def _in_reached(self, job: Callable[[Archive], T]) -> T:
        """Run a blocking job on the archive, if its manifest is there."""

        def checked(archive: Archive) -> T:
            _check_manifest(archive)
            return job(archive)

        return await self._in_archive(checked)

    async def _in_archive(self, job: Callable[[Archive], T]) -> T:
        logged = self._state.archive
        baseline = await ArchiveBucket(self._bus).baseline(logged.baseline)
        return await asyncio.to_thread(
            lambda: job(Archive(logged_location(logged.location), baseline.segments))
        )


def _check_manifest(archive: Archive) -> None:
    """Refuse a location without a manifest, such as a share that is not mounted."""
    if MANIFEST not in archive.location.sizes():
        raise ArchiveUnreachable(archive.location.url, f"it has no {MANIFEST}")


def _delete_leftover_content(archive: Archive) -> None:
    for name in archive.leftovers(archive.location.sizes()):
        if CONTENT in name:
            archive.location.delete(name)
