"""The task index: a SQLite projection of the log, with one row for each task and no user text.

It answers "is this id used?" and "where are this task's messages?", so that neither needs memory
that grows with history. It is a cache: whatever happens to its file, it is rebuilt from the log.
Of archived tasks it keeps only the ids, which are rebuilt from the baseline in NATS.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from routebook.broker.bus import Bus, retry_forever
from routebook.schemas import events
from routebook.schemas.choices import Choice, Match, Tokens
from routebook.store import task_blocks, tree_index
from routebook.store.archive import archived_ids
from routebook.store.archive.archived_ids import ArchivedIds, id_hash
from routebook.store.archive.baseline import (
    ArchiveBucket,
    ArchivedMeanwhile,
    SegmentSummary,
    load_baseline,
    read_mark,
)
from routebook.store.batches import Chain, hash_of
from routebook.store.index_file import IndexFile, IndexLost, Statements
from routebook.store.reader import read_log
from routebook.store.task_blocks import Block, Blocks

OPEN = "open"  # the status of a task that has no Result yet

# How a task's agent was chosen: by the router alone, by asking, or wrongly, as a person then said.
Certainty = Literal["sure", "unsure", "llm", "reviewer", "corrected"]

_FLUSH_ROWS = 1_000
_FLUSH_ROWS_REBUILDING = 20_000
_FLUSH_S = 1.0
_ARCHIVED_AT_ONCE = 500  # ids; other jobs run in between
_RESTORING = "restoring"  # the head of an index that has only a part of the baseline
_CHECKSUM_PRIME = 1_000_000_007

# A file made with any other text here is rebuilt. Change it when the meaning of a value changes.
_SCHEMA = """
CREATE TABLE progress (schema, position, head, sequence, tasks, ids_checksum, archived);
-- Every used id, as the two halves of its hash. The sequence is 0 where only a Result had the id.
CREATE TABLE ids (high INTEGER, low INTEGER, sequence INTEGER, PRIMARY KEY (high, low))
    WITHOUT ROWID;
CREATE TABLE tasks (
    sequence INTEGER PRIMARY KEY, task_id TEXT, at INTEGER, route TEXT, conversation TEXT,
    agent TEXT, method TEXT, confidence INTEGER, attempts INTEGER, decisions TEXT,
    tokens_in INTEGER, tokens_out INTEGER, status TEXT, finished_at INTEGER, erased INTEGER,
    parent TEXT, producer TEXT, certainty TEXT, unsure INTEGER, was_held INTEGER, rival TEXT,
    belongs_with TEXT
);
CREATE INDEX unlabelled ON tasks (sequence) WHERE unsure AND NOT was_held AND belongs_with = '';
CREATE INDEX doubts ON tasks (sequence) WHERE rival != '';
CREATE INDEX children ON tasks (parent) WHERE parent IS NOT NULL;
CREATE INDEX open_parents ON tasks (task_id) WHERE method = 'split' AND finished_at IS NULL;
CREATE INDEX turns ON tasks (conversation) WHERE conversation IS NOT NULL;
CREATE INDEX retries ON tasks (task_id) WHERE instr(task_id, '-retry-');
-- For the A2A gateway's ListTasks: its tasks by their ids, and by what precedes "a2a-" in those.
CREATE INDEX gateway_ids ON tasks (task_id) WHERE instr(task_id, 'a2a-');
CREATE INDEX gateway_owners ON tasks (substr(task_id, 1, instr(task_id, 'a2a-') - 1))
    WHERE instr(task_id, 'a2a-');
CREATE INDEX invalid ON tasks (sequence) WHERE route = '' AND NOT erased;
CREATE INDEX by_age ON tasks (finished_at) WHERE finished_at IS NOT NULL AND NOT erased;
-- Messages under a used id, until they are erased.
CREATE TABLE duplicates (sequence INTEGER PRIMARY KEY, task_id TEXT, at INTEGER, original INTEGER);
CREATE INDEX duplicates_by_task ON duplicates (task_id);
CREATE INDEX duplicates_by_age ON duplicates (at);
-- The tasks and duplicates of each person, by the keyed digest of the user_id.
CREATE TABLE users (user TEXT, sequence INTEGER, task_id TEXT, PRIMARY KEY (user, sequence))
    WITHOUT ROWID;
-- Decisions that were stored again, because a foreign message had taken their sequence.
CREATE TABLE moved_decisions (task_id TEXT, number INTEGER, PRIMARY KEY (task_id, number));
-- What happened to a task after it finished, except erasure by age.
CREATE TABLE later_events (sequence INTEGER, position INTEGER, event BLOB);
CREATE INDEX later_events_by_task ON later_events (sequence);
CREATE TABLE erased_on_request (task_id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE configuration (position INTEGER, event BLOB);
"""
_SCHEMA += task_blocks.SCHEMA + tree_index.SCHEMA + archived_ids.SCHEMA
_SCHEMA_HASH = hash_of(_SCHEMA.encode())
_NO_PROGRESS = _SCHEMA_HASH, 0, "", 0, 0, 0, None

# The events from which the history of the configuration follows.
CONFIGURATION = (*get_args(events.Change), events.Revised, events.LeaderChanged)

logger = logging.getLogger("routebook")


class TaskRow(Struct, gc=False):
    """A row of the table `tasks`."""

    sequence: int  # in the task stream
    task_id: str
    at: int  # when it arrived
    route: str  # empty if the task is invalid
    conversation: str | None = None  # the keyed digest of its name
    agent: str = ""  # this and the next two are of the last attempt
    method: str = ""
    confidence: int = 0
    attempts: int = 0
    decisions: str = ""  # their sequences in the decision stream, separated by spaces
    tokens_in: int = 0
    tokens_out: int = 0
    status: str = OPEN
    finished_at: int | None = None
    erased: bool = False
    parent: str | None = None  # the task that this one was split from
    producer: str = ""  # the authenticated user who sent it
    certainty: Certainty | Literal[""] = ""  # empty until an agent is chosen
    unsure: bool = False
    was_held: bool = False
    rival: str = ""  # in a doubtful or corrected choice, the other agent
    belongs_with: str = ""  # according to feedback

    @property
    def took_ms(self) -> int | None:
        return None if self.finished_at is None else max(0, self.finished_at - self.at)


_SEQUENCE_OF = "SELECT sequence FROM ids WHERE high = ? AND low = ?"
_PUT_ERASED = "REPLACE INTO erased_on_request VALUES (?)"
_PUT_CONFIGURATION = "INSERT INTO configuration VALUES (?, ?)"
_PUT_TASK = f"REPLACE INTO tasks VALUES ({', '.join('?' * len(TaskRow.__struct_fields__))})"


def _key(digest: bytes) -> tuple[int, int]:
    """Return an id's hash as two integers."""
    return divmod(int.from_bytes(digest), 1 << 56)


class TaskIndex:
    """The index. Feed it each batch of the log with `apply`. Any method may raise `IndexLost`.

    Changes collect in memory and are written in bulk. Every answer includes them.
    """

    def __init__(self, path: Path | None = None, *, with_tree: bool = True) -> None:
        """Open the file as it is, or a temporary one. `open_index` also checks it.

        Only a service that signs the log needs the Merkle tree.
        """
        self._file = IndexFile(path)
        self.tree, self._with_tree = tree_index.TreeIndex(self._query), with_tree
        self.chain = Chain()  # how far the log has been applied
        self._tasks = self._ids_checksum = 0
        self._archived_ids, self._blocks = ArchivedIds(self._file), Blocks(self._file)
        self._archived: int | None = None  # the tasks that ended up to this position have no row
        self._taking_archived = asyncio.Lock()
        self.is_archive_ahead = False  # `take_archived` has work to do
        self._open: dict[str, TaskRow] = {}  # rows that will change again
        self._changed: dict[str, TaskRow] = {}  # this and the next two are not written yet
        self._new_ids: dict[str, int] = {}
        self._statements: list[tuple[str, list[tuple[object, ...]]]] = []
        self._written = 0  # the position that the file has reached
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.Received: self._received,
            events.Duplicated: self._duplicated,
            events.Adopted: self._adopted,
            events.Decided: self._decided,
            events.DecisionMoved: self._decision_moved,
            events.Finished: self._finished,
            events.Corrected: self._corrected,
            events.Requested: self._note_if_later,
            events.QuestionCanceled: self._note_if_later,
            events.Erased: self._erased,
            events.ArchiveCleared: self._archive_cleared,
            events.DuplicatesErased: self._drop_duplicates,
            **dict.fromkeys(CONFIGURATION, self._configured),
        }
        try:
            if not self._file.read("SELECT 1 FROM sqlite_schema LIMIT 1"):
                self._file.create(_SCHEMA)
        except IndexLost:
            pass  # `open_index` notices this, and rebuilds

    # Look-ups

    def sequence_of(self, task_id: str) -> int | None:
        """Return the task's sequence in its stream: None if the id is not used.

        It is 0 if the task is archived, or only a Result has the id.
        """
        if task_id in self._new_ids:
            return self._new_ids[task_id]
        if rows := self._file.read(_SEQUENCE_OF, *_key(digest := id_hash(task_id))):
            return int(rows[0][0])
        return 0 if self._archived is not None and digest in self._archived_ids else None

    def is_archived(self, task_id: str) -> bool:
        return self._archived is not None and id_hash(task_id) in self._archived_ids

    def was_erased_on_request(self, task_id: str) -> bool:
        return bool(self._query("SELECT 1 FROM erased_on_request WHERE task_id = ?", task_id))

    def __contains__(self, task_id: str) -> bool:
        """Whether the id is used."""
        return self.sequence_of(task_id) is not None

    def find(self, task_id: str) -> TaskRow | None:
        if row := self._open.get(task_id) or self._changed.get(task_id):
            return row
        if not (sequence := self.sequence_of(task_id)):
            return None
        rows = self._file.read("SELECT * FROM tasks WHERE sequence = ?", sequence)
        return TaskRow(*rows[0]) if rows else None

    def select(self, condition: str, *parameters: object) -> list[TaskRow]:
        """Return the tasks that meet an SQL condition, which may end in ORDER BY and LIMIT."""
        rows = self._query(f"SELECT * FROM tasks WHERE {condition}", *parameters)
        return [TaskRow(*row) for row in rows]

    def at_sequences(self, sequences: list[int]) -> list[TaskRow]:
        """Return the tasks at these sequences of the task stream, newest first."""
        among = "sequence IN (SELECT value FROM json_each(?)) ORDER BY sequence DESC"
        return self.select(among, str(sequences))

    def count(self, condition: str, *parameters: object) -> int:
        return int(self._query(f"SELECT count(*) FROM tasks WHERE {condition}", *parameters)[0][0])

    def decisions_of(self, task_id: str) -> tuple[int, ...]:
        """Return the sequences at which the task's Decisions are stored."""
        row = self.find(task_id)
        moved = self._query("SELECT number FROM moved_decisions WHERE task_id = ?", task_id)
        return *map(int, row.decisions.split() if row else ()), *(number for (number,) in moved)

    def duplicates_of(self, task_id: str) -> dict[int, int]:
        """Return the times of the task's duplicates that are not erased, by their sequences."""
        return dict(self._query("SELECT sequence, at FROM duplicates WHERE task_id = ?", task_id))

    def messages_of(self, user: str, after: int = 0, limit: int = -1) -> list[tuple[int, str]]:
        """Return the sequence and the id of each of a person's tasks and duplicates, in order."""
        query = "SELECT sequence, task_id FROM users WHERE user = ? AND sequence > ?"
        return self._query(f"{query} ORDER BY sequence LIMIT ?", user, after, limit)

    def is_shared(self, conversation: str, user: str) -> bool:
        """Whether the conversation has a task that is not this person's."""
        of_others = "NOT EXISTS (SELECT 1 FROM users WHERE user = ? AND sequence = tasks.sequence)"
        return bool(self.select(f"conversation = ? AND {of_others} LIMIT 1", conversation, user))

    def duplicated_tasks(self) -> list[str]:
        """Return the ids of the tasks that have a duplicate that is not erased."""
        return [row[0] for row in self._query("SELECT DISTINCT task_id FROM duplicates")]

    def outlived_by_duplicates(self, until_ms: int, limit: int) -> list[str]:
        """Return the erased tasks that still have a duplicate from `until_ms` or earlier."""
        query = """SELECT task_id FROM duplicates WHERE at <= ? AND NOT EXISTS
            (SELECT 1 FROM tasks WHERE tasks.sequence = original AND NOT erased) LIMIT ?"""
        return list(dict.fromkeys(row[0] for row in self._query(query, until_ms, limit)))

    def later_events(self, row: TaskRow) -> list[tuple[int, events.Event]]:
        """Return the task's events since it finished, each with its position."""
        query = "SELECT position, event FROM later_events WHERE sequence = ? ORDER BY rowid"
        return [(at, events.decode_event(event)) for at, event in self._query(query, row.sequence)]

    def configuration(self) -> list[tuple[int, events.Event]]:
        """Return the events that changed the configuration, each with its position."""
        rows = self._query("SELECT position, event FROM configuration ORDER BY rowid")
        return [(position, events.decode_event(event)) for position, event in rows]

    def blocks(self) -> Iterator[Block]:
        """Yield all tasks in column form, newest block first. Use each before the next `await`."""
        self.flush()
        return self._blocks.newest_first()

    def pack_next_block(self) -> bool:
        """Prepare one full block ahead of `blocks`. Return False if there is none to prepare."""
        self.flush()
        return self._blocks.pack_next()

    def _query(self, query: str, *parameters: object) -> list[Any]:
        self.flush()
        return self._file.read(query, *parameters)

    # Following the log

    def apply(self, batch: list[events.Event], chain: Chain, flush_rows: int = _FLUSH_ROWS) -> None:
        """Take the events of the batch at which `chain` stands, if it is the next one."""
        if chain.position == self.chain.position + 1:
            self.chain = replace(chain)
            if self._with_tree and chain.data:
                self.tree.add(chain.position, chain.data, batch)
            self.add(batch, flush_rows)

    def add(self, batch: list[events.Event], flush_rows: int = _FLUSH_ROWS_REBUILDING) -> None:
        """Take events, wherever they are in the log."""
        handler_of = self._handlers.get
        for event in batch:
            if handler := handler_of(type(event)):
                handler(event)
        if len(self._changed) + len(self._statements) >= flush_rows:
            self.flush()

    async def catch_up(
        self, bus: Bus, pause: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
    ) -> None:
        """Read the log to its end. `pause` is awaited after each batch."""
        await self.take_archived(bus)
        chain = replace(self.chain)
        try:
            async with aclosing(read_log(bus, chain)) as batches:
                async for batch, _ in batches:
                    self.apply(batch.events, chain, _FLUSH_ROWS_REBUILDING)
                    await pause()
        except ArchivedMeanwhile:
            raise self._file.lost("ends in the archived part of the log") from None
        self.flush()

    async def keep_up(self, bus: Bus) -> None:
        """Write the changes every second, and drop the rows of archived tasks, for ever."""
        while True:
            await asyncio.sleep(_FLUSH_S)
            self.flush()
            if self.is_archive_ahead:
                await retry_forever(partial(self.take_archived, bus))

    async def take_archived(self, bus: Bus) -> None:
        """Keep only the ids of archived tasks. An empty index starts from the baseline."""
        async with self._taking_archived:
            if self.chain.head == _RESTORING:
                raise self._file.lost("was interrupted while it read the baseline")
            position, mark = self.chain.position, await read_mark(bus)
            if mark.position > (self._archived or 0) and not 0 < position < mark.position:
                await self._take_baseline(bus)
            self.is_archive_ahead = False

    async def _take_baseline(self, bus: Bus) -> None:
        (baseline, _), bucket = await load_baseline(bus), ArchiveBucket(bus)
        if is_empty := not self.chain.position:
            self.chain = Chain(0, _RESTORING)
        elif self.chain.position < baseline.position:
            return
        if self._archived is None:
            self._archived = 0
            self._write_now(self._archived_ids.creating())
        for segment, digest in zip(baseline.segments, baseline.summaries, strict=True):
            if segment.last > self._archived:
                summary = await bucket.summary(digest)
                if is_empty:
                    self._restore(summary, segment.first)
                await self._move_ids(summary.ids, has_rows=not is_empty)
                self._archived = segment.last
        state, chain = baseline.start()
        if is_empty:
            self.chain, self.tree.secret_check = chain, state.secret_check
            self.add(baseline.events_of_open_tasks())
        rowless = "sequence <= ? AND sequence NOT IN (SELECT sequence FROM tasks)"
        self._write_now(
            (f"DELETE FROM {table} WHERE {rowless}", [(state.tasks_read,)])
            for table in ("duplicates", "users", "later_events")
        )

    def _restore(self, summary: SegmentSummary, first: int) -> None:
        if self._with_tree:
            for position, batch in enumerate(summary.batches, first):
                self.tree.add_hashed(position, batch)
        erased = [(task_id,) for task_id in summary.erased]
        self._write_now([(_PUT_ERASED, erased), (_PUT_CONFIGURATION, summary.configuration)])

    async def _move_ids(self, joined: bytes, has_rows: bool) -> None:
        digests = list(archived_ids.split_ids(joined))
        at_once = _ARCHIVED_AT_ONCE if has_rows else _FLUSH_ROWS_REBUILDING
        for start in range(0, len(digests), at_once):
            self.flush()
            some = digests[start : start + at_once]
            keys = map(_key, some) if has_rows else ()
            ids = [(*key, *row) for key in keys for row in self._file.read(_SEQUENCE_OF, *key)]
            sequences = [(sequence,) for *_, sequence in ids if sequence]
            self._ids_checksum -= sum(sum(row) % _CHECKSUM_PRIME for row in ids)
            self._tasks -= len(sequences)
            self._write_now(
                [
                    *self._archived_ids.adding(some),
                    ("DELETE FROM ids WHERE high = ? AND low = ? AND sequence = ?", ids),
                    ("DELETE FROM tasks WHERE sequence = ?", sequences),
                    *Blocks.dropping(sequence for (sequence,) in sequences),
                ]
            )
            await asyncio.sleep(0)

    def _write_now(self, statements: Statements) -> None:
        self._statements += [(sql, list(map(tuple, rows))) for sql, rows in statements]
        self.flush()

    def check(self) -> None:
        """Raise `IndexLost` unless every answer so far came from an intact file."""
        self._file.check()

    def flush(self) -> None:
        self.check()
        if (
            self._changed
            or self._new_ids
            or self._statements
            or self._written < self.chain.position
        ):
            self._file.write(self._changes())
            self._changed, self._new_ids, self._statements = {}, {}, []
            self._written = self.chain.position

    def close(self) -> None:
        with suppress(IndexLost):
            self.flush()
        self._file.close()

    def _changes(self) -> Statements:
        ids = sorted((*_key(id_hash(name)), sequence) for name, sequence in self._new_ids.items())
        self._ids_checksum += sum(sum(row) % _CHECKSUM_PRIME for row in ids)
        self._tasks += sum(sequence > 0 for *_, sequence in ids)
        yield "REPLACE INTO ids VALUES (?, ?, ?)", ids
        yield _PUT_TASK, map(astuple, self._changed.values())
        yield from Blocks.dropping(row.sequence for row in self._changed.values())
        yield from self._statements
        if self._with_tree:
            yield from self.tree.changes()
        chain = self.chain
        progress = chain.position, chain.head, chain.sequence, self._tasks, self._ids_checksum
        columns = "rowid, schema, position, head, sequence, tasks, ids_checksum, archived"
        yield (
            f"REPLACE INTO progress ({columns}) VALUES (1, ?, ?, ?, ?, ?, ?, ?)",
            [(_SCHEMA_HASH, *progress, self._archived)],
        )

    def _resume(self) -> bool:
        """Go on from where the file ends. Return False if it is incomplete or corrupt."""
        try:
            progress = (self._file.read("SELECT * FROM progress") or [_NO_PROGRESS])[0]
            if progress[0] != _SCHEMA_HASH or progress[2] == _RESTORING:
                return False
            _, position, head, sequence, self._tasks, self._ids_checksum, self._archived = progress
            self.chain, self._written = Chain(position, head, sequence), position
            if self._with_tree and not self.tree.resume(position, self._file.read):
                return False
            found = self._file.read(
                "SELECT (SELECT count(*) FROM tasks), "
                "(SELECT coalesce(sum((high + low + sequence) % ?), 0) FROM ids)",
                _CHECKSUM_PRIME,
            )
        except IndexLost:
            return False
        return isinstance(sequence, int) and found == [(self._tasks, self._ids_checksum)]

    def _received(self, event: events.Received) -> None:
        request, task_id = event.request, event.task
        row = TaskRow(event.sequence, task_id, event.at, "", parent=event.parent)
        row.producer = event.producer or ""
        if request:
            row.route, row.conversation = request.route, request.conversation or None
        self._open[task_id] = self._changed[task_id] = row
        self._new_ids[task_id] = event.sequence
        self._note_user(event)

    def _duplicated(self, event: events.Duplicated) -> None:
        row = event.sequence, event.task, event.at, self.sequence_of(event.task)
        self._statements.append(("REPLACE INTO duplicates VALUES (?, ?, ?, ?)", [row]))
        self._note_user(event)
        self._note_if_later(event)

    def _note_user(self, event: events.Received | events.Duplicated) -> None:
        if event.user:
            row = event.user, event.sequence, event.task
            self._statements.append(("REPLACE INTO users VALUES (?, ?, ?)", [row]))

    def _adopted(self, event: events.Adopted) -> None:
        self._new_ids[event.task] = 0

    def _decided(self, event: events.Decided) -> None:
        if row := self._change(event.task):
            choice, observed = event.choice, event.observed
            if observed.review and row.agent and choice.agent not in (None, row.agent):
                row.certainty, row.rival = "corrected", row.agent
            elif not observed.review:
                row.certainty, row.unsure = _certainty_of(choice), choice.unsure
                row.rival = _rival_of(choice, observed.match)
                row.was_held |= choice.held is not None
            row.agent, row.method = choice.agent or "", choice.method
            row.confidence, row.attempts = choice.confidence, event.attempt
            row.decisions += f"{event.number} "
            for answer in (observed.advice, observed.verdict):
                if answer and answer.tokens:
                    spent = Tokens.of(answer.tokens.input, answer.tokens.output)
                    row.tokens_in += spent.input
                    row.tokens_out += spent.output

    def _decision_moved(self, event: events.DecisionMoved) -> None:
        row = event.task, event.number
        self._statements.append(("REPLACE INTO moved_decisions VALUES (?, ?)", [row]))

    def _finished(self, event: events.Finished) -> None:
        if row := self._change(event.task):
            row.status, row.finished_at = event.status, event.at
            self._open.pop(event.task, None)

    def _corrected(self, event: events.Corrected) -> None:
        if row := self._change(event.task):
            row.belongs_with = event.right
            if event.right != row.agent:
                row.certainty, row.rival = "corrected", event.right
        self._note_if_later(event)

    def _note_if_later(
        self,
        event: events.Duplicated
        | events.Corrected
        | events.Requested
        | events.QuestionCanceled
        | events.Erased,
    ) -> None:
        if event.task not in self._open and (sequence := self.sequence_of(event.task)):
            row = sequence, self.chain.position, msgspec.json.encode(event)
            self._statements.append(("INSERT INTO later_events VALUES (?, ?, ?)", [row]))

    def _erased(self, event: events.Erased) -> None:
        if event.reason == "request":
            self._note_if_later(event)
            self._statements.append((_PUT_ERASED, [(event.task,)]))
        if row := self._change(event.task):
            row.erased = True
        self._drop_duplicates(event)

    def _drop_duplicates(self, event: events.Erased | events.DuplicatesErased) -> None:
        sequences: list[tuple[object, ...]] = [(sequence,) for sequence in event.sequences]
        self._statements.append(("DELETE FROM duplicates WHERE sequence = ?", sequences))

    def _archive_cleared(self, _: events.ArchiveCleared) -> None:
        self.is_archive_ahead = True

    def _configured(self, event: events.Event) -> None:
        row = self.chain.position, msgspec.json.encode(event)
        self._statements.append((_PUT_CONFIGURATION, [row]))

    def _change(self, task_id: str) -> TaskRow | None:
        """Return the task's row, which the next flush will write."""
        if row := self.find(task_id):
            self._changed[task_id] = row
        return row


def _certainty_of(choice: Choice) -> Certainty | Literal[""]:
    if choice.held:
        return "reviewer"
    if choice.method == "llm_tiebreaker":
        return "llm"
    return "" if choice.agent is None else "unsure" if choice.unsure else "sure"


def _rival_of(choice: Choice, match: Match | None) -> str:
    """Return the other agent that the text may have been for, if the choice was in doubt."""
    is_llms = choice.method == "llm_tiebreaker"
    if not (match and (choice.unsure or is_llms)):
        return ""
    # A fit names only one of several equal agents, so the router's own choice may not be named.
    fits = match.fits[1:] if choice.agent and choice.shared_by and not is_llms else match.fits
    return next((fit.agent for fit in fits if fit.agent != choice.agent), "")


async def open_index(
    bus: Bus, path: Path | None, lost: TaskIndex | None = None, *, with_tree: bool = True
) -> TaskIndex:
    """Return the index at `path` if it is intact and of this log, and otherwise an empty one.

    It may be behind the log. `lost` is the index that it replaces; if that one met a full disk,
    the new one is temporary.
    """
    index = TaskIndex(None if lost and lost._file.is_disk_full else path, with_tree=with_tree)
    try:
        if await asyncio.to_thread(index._resume):
            chain = index.chain
            if not chain.position:
                return index
            last = await retry_forever(partial(bus.get, bus.names.log_stream, chain.sequence))
            if last and hash_of(last.data) == chain.head:
                return index
    except BaseException:
        index._file.close()
        raise
    logger.warning("the task index %s does not match the log; rebuilding it", index._file.path)
    index._file.discard()
    if (index := TaskIndex(path, with_tree=with_tree))._resume() and not index.chain.position:
        return index
    index._file.close()
    return TaskIndex(with_tree=with_tree)


def index_path(folder: Path | None, namespace: str, service: str) -> Path | None:
    """Return where a service keeps its index."""
    return folder and folder / f"{namespace}.{service}.sqlite"


def fits_in_index(event: events.Event) -> bool:
    """Whether SQLite can hold the event's numbers. An altered event may have any."""
    numbers = [event.at, getattr(event, "sequence", 0)]
    if isinstance(event, events.Decided):
        numbers += event.attempt, event.choice.confidence
    return min(numbers) >= 0 and max(numbers) < 2**62
