"""Checks stored messages against the digests that the log holds."""

import asyncio
import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import aclosing, suppress

from msgspec import Struct

from routebook.broker.bus import NoStream
from routebook.replay.log_scan import LogScan, Progress, Watchers, together
from routebook.replay.sources import Digest, LiveLog, archive_in, body_ref_in, digests_in, places_in
from routebook.replay.wording import count
from routebook.schemas.events import (
    Archived,
    ArchiveExpired,
    ContentLost,
    Decided,
    Duplicated,
    DuplicatesErased,
    Erased,
    Event,
    Finished,
    Received,
)
from routebook.store.archive.open_tasks import OpenTasks
from routebook.store.audit_file import Content, Place
from routebook.store.batches import hash_of
from routebook.store.results import find_result
from routebook.store.signatures import content_digest

_FURTHER_PASSES = 100
_FINISHED_WAIT_S = 2
_POLL_S = 0.02
_NAMES = {"task": "message", "result": "Result", "note": "note", "decision": "stored Decision"}


class ContentCounts(Struct):
    """Of messages: tasks, Results and notes."""

    checked: int = 0
    altered: int = 0
    erased: int = 0
    missing: int = 0  # gone, and the log knows of no erasure
    lost: int = 0  # gone, and a repair has recorded that
    dropped: int = 0  # deleted by `archive --drop-content`
    unchecked: int = 0  # stored, but no coordinator gave the key of its digest


class ContentCheck:
    """Checks the messages that it is told to `expect`, and accounts for each one that is gone."""

    def __init__(
        self,
        scan: LogScan,
        on_content: Callable[[Content], None] | None = None,
        on_page: Callable[[list[bytes]], None] | None = None,
    ) -> None:
        self._scan, self._on_content, self._on_page = scan, on_content, on_page
        self.counts = ContentCounts()
        self.before_counting: list[Callable[[], None]] = []  # these may still call `note_gone`
        self._to_check: list[Digest] = []
        self._gone: dict[str, list[Digest]] = {}  # until an Erased accounts for them
        self._erased: set[str] = set()
        self._erased_duplicates: set[int] = set()  # their sequences
        self._lost: list[ContentLost] = []
        self._segments: list[Archived] = []
        self._expired_until = -1
        self._marked: set[Digest] = set()  # the archive says that these are erased
        self._only_marked = 0  # and the log does not
        self._open = OpenTasks(scan.state)
        self._ended: list[tuple[int, dict[str, list[Event]]]] = []  # in this page, by position
        self._ended_at: dict[Place, int] = {}  # for a message that is gone: where its task ended
        self._not_archived = 0  # messages of the tasks that are open at the archive's end
        scan.after_page.append(self._after_page)

    @property
    def watchers(self) -> Watchers:
        """The watchers that check every message of the log."""
        if not self._scan.source.has_content:
            return {}
        with_digests: tuple[type, ...] = Received, Duplicated, Decided, Finished
        return {**dict.fromkeys(with_digests, self.expect), Erased: self.on_erased}

    def expect(self, event: Event) -> None:
        """Check the event's messages once its page has been read."""
        self._to_check += digests_in(event, self._scan.position)

    def note_gone(self, digest: Digest) -> None:
        """Count a missing message as erased, or keep it until a later event explains it."""
        if digest.task in self._erased or self._is_erased_duplicate(digest):
            self.counts.erased += 1
        else:
            self._gone.setdefault(digest.task, []).append(digest)

    def on_erased(self, event: Erased) -> None:
        self._erased.add(event.task)
        self.counts.erased += len(self._gone.pop(event.task, ()))

    def _on_duplicates_erased(self, event: DuplicatesErased) -> None:
        self._erased_duplicates.update(event.sequences)
        for digest in self._gone.pop(event.task, ()):
            self.note_gone(digest)

    def _is_erased_duplicate(self, digest: Digest) -> bool:
        return digest.kind == "task" and digest.sequence in self._erased_duplicates

    def is_logged_as_lost(self, kind: str, sequence: int) -> bool:
        for event in self._lost:
            at = bisect_right(event.ranges, sequence, key=lambda run: run[0])
            if event.kind == kind and at and sequence <= event.ranges[at - 1][1]:
                return True
        return False

    def _on_expired(self, event: ArchiveExpired) -> None:
        self._expired_until = max(self._expired_until, event.until)

    def _follow_task(self, event: Received | Decided | Finished) -> None:
        self._open.keep(event)
        if isinstance(event, Finished):
            self._ended.append((self._scan.position, self._open.end(event)))

    def _note_ends(self) -> None:
        for position, tasks in self._ended if self._gone else ():
            for task_id in tasks.keys() & self._gone.keys():
                self._ended_at |= dict.fromkeys(places_in(tasks[task_id]), position)
        self._ended = []

    def _segment_of(self, digest: Digest) -> Archived | None:
        """Return the segment with which the message left NATS."""
        position = self._ended_at.get((digest.kind, digest.sequence), digest.position)
        at = bisect_right(self._segments, position, key=lambda one: one.first)
        return self._segments[at - 1] if at and position <= self._segments[at - 1].last else None

    def _count_archived(self, is_log_whole: bool) -> None:
        """Account for what archiving has dropped, and for what was erased in the archive."""
        if not (self._gone and (self._segments or self._marked)):
            return
        staying = places_in(self._open)
        for task_id in list(self._gone):
            for each in self._gone.pop(task_id):
                segment = None if (each.kind, each.sequence) in staying else self._segment_of(each)
                if segment and not segment.with_content:
                    self.counts.dropped += 1
                elif segment and segment.first_at <= self._expired_until:
                    self.counts.erased += 1
                elif each in self._marked and not is_log_whole:
                    self.counts.erased += 1
                    self._only_marked += 1
                else:
                    self._gone.setdefault(task_id, []).append(each)

    def _count_lost(self) -> None:
        for task_id, digests in list(self._gone.items()) if self._lost else ():
            missing = [d for d in digests if not self.is_logged_as_lost(d.kind, d.sequence)]
            self.counts.lost += len(digests) - len(missing)
            self._gone[task_id] = missing
            if not missing:
                del self._gone[task_id]

    async def _after_page(self) -> None:
        wanted, self._to_check = self._to_check, []
        if wanted:
            async with aclosing(self._scan.source.contents(wanted)) as contents:
                async for digest, content in contents:
                    self._check(digest, content)
        self._note_ends()
        if self._on_page:
            self._on_page(self._scan.page)

    async def run(
        self,
        watchers: Watchers,
        progress: Progress | None,
        until: Callable[[], bool] = lambda: False,
        awaits_results: Callable[[], bool] = lambda: False,
    ) -> None:
        """Read the log, and count the messages that are gone although no erasure is logged."""
        scan = self._scan
        followed = (Received, Decided, Finished) if scan.source.has_content else ()
        explaining_losses: Watchers = {
            **dict.fromkeys(followed, self._follow_task),
            ContentLost: self._lost.append,
            Archived: self._segments.append,
            ArchiveExpired: self._on_expired,
            DuplicatesErased: self._on_duplicates_erased,
        }
        watchers = together(explaining_losses, watchers)
        live = scan.source if isinstance(scan.source, LiveLog) else None
        last_result = await live.last_result() if live else 0
        await scan.run(watchers, until=until, progress=progress)
        if live and scan.at_end:
            # A Result is stored a moment before the coordinator logs it.
            give_up_at = time.monotonic() + _FINISHED_WAIT_S
            while (
                awaits_results()
                and time.monotonic() < give_up_at
                and await live.has_unlogged_result(scan.state, last_result)
            ):
                await asyncio.sleep(_POLL_S)
                await scan.run(watchers)
        for settle in self.before_counting:
            settle()
        self._count_lost()
        self._count_archived(is_log_whole=bool(live) and scan.at_end)
        if live and self._gone:
            await (self._read_on(watchers) if scan.at_end else self._ask_results(live))
        if live and (self._gone or scan.has_problems or self.counts.dropped):
            await live.raise_if_archived_meanwhile(scan.began_after)
        if any(position for position, _ in scan.source.damage):
            self._gone = {}  # the erasures may be in what was cut off
        self.counts.missing = sum(map(len, self._gone.values()))

    def report_missing(self) -> None:
        """Report each missing message as a problem.

        `replay` does not call this, since it needs no content.
        """
        while self._gone:
            for each in self._gone.popitem()[1]:
                message = f"{_name(each)} is gone, and no erasure is logged"
                self._scan.report(message, each.position)

    def caveats(self) -> list[str]:
        if not self._scan.source.has_content:
            what = "archive" if archive_in(self._scan.source) else "file"
            return [f"The {what} holds no content, so its digests were not checked."]
        source = self._scan.source
        caveats = source.caveats() if isinstance(source, LiveLog) else []
        if self.counts.dropped:
            caveats.append(
                f"Archiving has deleted {count(self.counts.dropped, 'message')}, as asked."
            )
        if self._not_archived:
            messages = count(self._not_archived, "message")
            caveats.append(
                f"The archive lacks {messages} of tasks that were still open at its end. "
                "A later run archives them."
            )
        if self._only_marked:
            messages = count(self._only_marked, "message")
            caveats.append(
                f"The archive marks {messages} as erased. The erasure came later than what was "
                "read, so only `routebook verify` with the live log can confirm it."
            )
        if self.counts.unchecked:
            messages = count(self.counts.unchecked, "stored message")
            caveats.append(f"No coordinator gave the keys, so {messages} could not be checked.")
        if self._gone:
            messages = count(self.counts.missing, "message")
            caveats.append(
                f"The log knows of no erasure of {messages}, now gone; see `routebook verify`."
            )
        return caveats

    async def _read_on(self, watchers: Watchers) -> None:
        """Read the newest batches, which hold the erasure of any message that went meanwhile."""
        known: set[str] = set()
        for _ in range(_FURTHER_PASSES):
            if self._gone.keys() <= known:
                return
            known = set(self._gone)
            await self._scan.run(watchers)

    async def _ask_results(self, source: LiveLog) -> None:
        """Count a task as erased if its Result says so: the scan stopped before that event."""
        for task_id in list(self._gone):
            with suppress(ValueError, NoStream):
                result = await find_result(source.bus, task_id, whole=False)
                if result and result.status == "erased":
                    self.counts.erased += len(self._gone.pop(task_id))

    def _check(self, digest: Digest, content: Content | None) -> None:
        counts = self.counts
        if content is None:
            archive = archive_in(self._scan.source)
            absence = archive and archive.absence(digest)
            if absence == "dropped":
                counts.dropped += 1
            elif absence == "open" and archive is self._scan.source:
                self._not_archived += 1
            elif absence != "unreadable":  # which is reported once
                self.note_gone(digest)
            if absence == "erased" and digest.task in self._gone:
                self._marked.add(digest)
        elif not content.key and isinstance(self._scan.source, LiveLog):
            if self._scan.source.keyless:
                counts.unchecked += 1
                if self._on_content:
                    self._on_content(content)
            else:  # a coordinator withholds only the keys of erased tasks
                self.note_gone(digest)
        else:
            if is_intact(digest, content):
                counts.checked += 1
            else:
                counts.altered += 1
                self._scan.report(f"{_name(digest)} does not match its digest", digest.position)
            if self._on_content:
                self._on_content(content)


def is_intact(digest: Digest, content: Content) -> bool:
    data = content.data
    try:
        if content_digest(bytes.fromhex(content.key), data) != digest.digest:
            return False
    except ValueError:
        return False
    ref = body_ref_in(data) if digest.kind == "result" else None
    body_sha256 = None if content.body is None else hash_of(content.body.encode())
    return content.task == digest.task and body_sha256 == (ref.sha256 if ref else None)


def _name(digest: Digest) -> str:
    return f"the {_NAMES[digest.kind]} of task {digest.task!r}"
