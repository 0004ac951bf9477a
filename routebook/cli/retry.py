"""`routebook retry`."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Annotated

from cyclopts import Parameter

from routebook.broker.bus import Bus, Stored
from routebook.broker.connection import open_bus
from routebook.broker.consumer import scan
from routebook.cli.answers import AnswerPrinter
from routebook.cli.options import ID, NATS, Json, Nats, Since
from routebook.cli.printing import one_line, print_json, progress_bar, say, warn
from routebook.client import reruns
from routebook.client.feeds import sequence_before
from routebook.client.outgoing import Outgoing
from routebook.client.publishing import Publisher
from routebook.schemas.errors import InvalidInput
from routebook.schemas.messages import Result, Status
from routebook.schemas.subjects import full_id
from routebook.store.results import decode_result, find_result


async def retry(
    task_id: Annotated[str | None, ID] = None,
    /,
    *,
    status: list[Status] | None = None,
    since: Since = None,
    wait: Annotated[bool, Parameter(negative="--no-wait", show_default=False)] = False,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Send a task that has ended again, under a new id.

    routebook retry 3f9c2a
    routebook retry --status undeliverable --since 2h

    The second form leaves out tasks that have been retried, so it is safe to repeat. A retry that
    has itself ended with that status is sent again. Of a split task, it retries only the children.
    A deadline that has passed is dropped.

    Parameters
    ----------
    status
        Every task with this status. An agent may already have acted on an `unknown` one.
    wait
        Wait for the new Result of one task, and print it.
    """

    def report(old_id: str, new_id: str) -> None:
        if json:
            print_json({"task_id": new_id, "retry_of": old_id})
        else:
            say(one_line(f"Sent {old_id} again as {new_id}"))

    if task_id and not status and not since:
        async with nats.connect() as book:
            new_id = await book.retry(task_id)
            if wait:
                return AnswerPrinter(json=json).finish(await book.result(new_id))
        report(task_id, new_id)
        return 0
    if task_id or wait or not status or not since:
        raise InvalidInput(
            "give an id, or both --status and --since without --wait, "
            "as in routebook retry --status undeliverable --since 2h"
        )
    async with open_bus(nats.settings) as bus:
        return await _retry_all(bus, status, since, report)


async def _retry_all(
    bus: Bus, statuses: list[Status], since: datetime, report: Callable[[str, str], None]
) -> int:
    stream, publisher = bus.names.result_stream, Publisher(bus)
    sent = skipped = 0

    async def is_retried(result: Result) -> bool:
        """Whether the task's retry has ended, or the task that it was split from has a retry."""
        if result.parent:
            parents_retry = reruns.next_id(full_id(result.producer, result.parent))
            if await reruns.is_known(bus, parents_retry):
                return True
        return bool(await find_result(bus, reruns.next_id(result.full_id), whole=False))

    async def load(result: Result) -> Outgoing | None:
        nonlocal skipped
        # A split task's children are retried one by one. With it, each request would run twice.
        if result.children or await is_retried(result):
            return None
        try:
            return await reruns.copy_of(bus, result, reruns.next_id(result.full_id))
        except InvalidInput as error:
            warn(one_line(f"Skipped: {error}"))
            skipped += 1
            return None

    after = await sequence_before(bus, stream, since)
    with progress_bar("Reading Results", await bus.last_sequence(stream) - after) as advance:
        async with aclosing(scan(bus, stream, after)) as pages:
            async for page in pages:
                wanted = [result for result in _results_in(page) if result.status in statuses]
                # Loaded together, and published in order, as the turns of a conversation need.
                loaded = zip(wanted, await asyncio.gather(*map(load, wanted)), strict=True)
                copies = {result.full_id: copy for result, copy in loaded if copy}
                await asyncio.gather(*(publisher.publish(copy, None) for copy in copies.values()))
                for old_id, copy in copies.items():
                    report(old_id, copy.task_id)
                sent += len(copies)
                advance(len(page))
    warn(f"{sent:,} sent again" + (f", {skipped:,} skipped." if skipped else "."))
    return 1 if skipped else 0


def _results_in(page: list[Stored]) -> list[Result]:
    results = []
    for message in page:
        with suppress(ValueError, RecursionError):  # whoever may write Results can write junk
            results.append(decode_result(message.data))
    return results
