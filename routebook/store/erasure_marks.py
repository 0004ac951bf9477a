"""Finds the erasures that an archive shows, and whose events were lost with the log's end.

Nothing signs a content file, so a mark may be forged. A repair reports each kind that it accepts.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from routebook.schemas import events
from routebook.store.archive.files import Archive, DamagedSegment
from routebook.store.losses import LogContents

_NAMES_SHOWN = 10


@dataclass
class ErasureMarks:
    tasks: set[str] = field(default_factory=set)
    duplicates: dict[str, list[int]] = field(default_factory=dict)  # erased without their task
    expired: dict[str, int] = field(default_factory=dict)  # segment: the time of its first event

    def findings(self) -> Iterator[str]:
        kinds: dict[str, Collection[str]] = {
            "tasks that the archive marks as erased": self.tasks,
            "tasks with a duplicate that the archive marks as erased": self.duplicates,
            "segments of the archive whose content has expired": self.expired,
        }
        for what, names in kinds.items():
            if names:
                shown = ", ".join(
                    sorted(names)[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN)
                )
                yield f"{what}, although the log does not say so: {len(names):,} ({shown})"

    def actions(self) -> Iterator[str]:
        if self.tasks or self.duplicates or self.expired:
            yield (
                "log the archive's erasures again, so that `verify` accepts them; anyone who can "
                "write to the archive could have made them, so compare them with your own records"
            )


def find_erasure_marks(archive: Archive, live: LogContents) -> ErasureMarks:
    """Return the marks that neither the archived log nor `live` explains. It blocks."""
    marks, archived = ErasureMarks(), LogContents()
    duplicates, children, had_content = set(), set(), set()
    for name, event in _events(archive):
        match event:
            case events.Erased() | events.DuplicatesErased() | events.ArchiveExpired():
                archived.note_messages(event)
            case events.Received() if event.parent:
                children.add(event.task)
            case events.Finished() if event.task not in children:  # a child waits for its parent
                had_content.add(name)
            case events.Duplicated():
                duplicates.add(event.sequence)
                had_content.add(name)
    erased = archived.erased | live.erased
    duplicates_erased = archived.explained["task"] | live.explained["task"]
    expired_until = max(archived.expired_until, live.expired_until)
    has_older_content = False
    for segment in archive.segments:
        if not segment.with_content:
            continue
        is_empty, has_expired, has_content = True, False, False
        with suppress(DamagedSegment):  # `verify` names it
            for item, _ in archive.items(segment):
                is_empty = False
                if not item.erased:
                    has_content = True
                elif item.task in erased:
                    continue
                elif item.erased == "retention":
                    has_expired = True
                elif item.content != "task" or item.sequence not in duplicates:
                    marks.tasks.add(item.task)
                elif item.sequence not in duplicates_erased:
                    marks.duplicates.setdefault(item.task, []).append(item.sequence)
            has_expired |= is_empty and segment.name in had_content
            # Content expires oldest first, so anything else is not an expiry.
            if has_expired and not has_older_content and segment.first_at > expired_until:
                marks.expired[segment.name] = segment.first_at
        has_older_content |= has_content
    for task_id in marks.tasks:
        marks.duplicates.pop(task_id, None)
    return marks


def _events(archive: Archive) -> Iterator[tuple[str, events.Event]]:
    """Yield each event that can be read, with the name of its segment."""
    for segment in archive.segments:
        with suppress(DamagedSegment):
            yield from ((segment.name, each) for each in archive.events_in(segment))
