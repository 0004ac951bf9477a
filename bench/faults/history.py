"""Reads every Result and Decision, from the archive and from NATS.

Only the fields that the check needs are kept, since there may be millions.
"""

from collections import defaultdict
from contextlib import aclosing
from datetime import datetime

import msgspec
from msgspec import Struct

from routebook.broker.consumer import scan
from routebook.replay.sources import LiveLog
from routebook.schemas.events import Decided, Duplicated, Received
from routebook.schemas.messages import Problem
from routebook.schemas.subjects import own_id, split_id
from routebook.schemas.upgrades import decode_batch
from routebook.store.archive.files import Archive
from routebook.store.archive.locations import logged_location


class Result(Struct, frozen=True, gc=False):
    task_id: str
    status: str
    agent: str | None = None
    attempts: int = 0
    text: str = ""
    producer: str | None = None
    parent: str | None = None
    children: tuple["Result", ...] = ()
    error: Problem | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


class Decision(Struct, frozen=True, gc=False):
    task_id: str
    attempt: int
    selected_agent: str | None
    method: str = ""
    held: str | None = None
    producer: str | None = None
    parent: str | None = None


class History(Struct):
    results: list[Result]
    decisions: list[Decision]
    archived: int  # how many of the Results are in the archive
    arrivals: dict[str, list[str]]  # for each watched id, "Received" or "Duplicated" for each copy


async def read_history(bus, watched_ids):
    """An archive keeps no Decision messages, so the logged events stand for those that are gone."""
    # NATS is read first, so that a message which is archived meanwhile is not missed.
    results = await _stored(bus, bus.names.result_stream, Result)
    decisions = await _stored(bus, bus.names.decision_stream, Decision)
    log, arrivals, archived = LiveLog(bus), defaultdict(list), 0
    _, chain = await log.start(None, None)
    async with aclosing(log.pages(chain)) as pages:
        async for page in pages:
            for batch in (decode_batch(stored.data) for stored in page):
                for event in batch.events:
                    if type(event) is Decided and batch.position <= log.baseline.position:
                        decisions.setdefault(event.number, _decision_in(event))
                    elif type(event) in (Received, Duplicated) and event.task in watched_ids:
                        arrivals[event.task].append(type(event).__name__)
    for segment in log.baseline.segments:
        for item, _ in Archive(logged_location(log.mark.location), [segment]).items(segment):
            if item.content == "result":
                results[item.sequence] = msgspec.json.decode(item.text, type=Result)
                archived += 1
    return History(_in_order(results), _in_order(decisions), archived, arrivals)


async def _stored(bus, stream, kind):
    decode = msgspec.json.Decoder(kind).decode
    async with aclosing(scan(bus, stream)) as pages:
        return {message.sequence: decode(message.data) async for page in pages for message in page}


def _decision_in(event):
    (producer, task_id), choice = split_id(event.task), event.choice
    parent = own_id(event.parent)
    return Decision(
        task_id, event.attempt, choice.agent, choice.method, choice.held, producer, parent
    )


def _in_order(by_sequence):
    return [by_sequence[sequence] for sequence in sorted(by_sequence)]
