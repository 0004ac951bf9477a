"""Commands about tasks that were sent: `cancel`, `retry`, `feedback` and `erase`."""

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
from routebook.cli.options import NATS, Json, Nats, Since, person_in
from routebook.cli.printing import one_line, print_json, progress_bar, say, warn
from routebook.client import reruns
from routebook.client.feeds import sequence_before
from routebook.client.outgoing import Outgoing
from routebook.client.publishing import Publisher
from routebook.replay.wording import count
from routebook.schemas.errors import InvalidInput
from routebook.schemas.messages import Result, Status
from routebook.store.results import decode_result, find_result

ID = Parameter(name="ID", help="The task's id.")
WAIT = Parameter(negative="--no-wait", show_default=False)

_CANCELED = {
    "canceled": "Canceled {}.",
    "requested": "Asked the agent to stop {}; its Result will say how it ended.",
    "already_finished": "The task {} had already ended.",
}


async def cancel(task_id: Annotated[str, ID], /, *, json: Json = False, nats: Nats = NATS) -> None:
    """Stop a task. If an agent has begun it, that agent is asked to stop."""
    async with nats.connect() as book:
        canceled = await book.cancel(task_id)
    print_json(canceled) if json else say(_CANCELED[canceled.outcome].format(one_line(task_id)))


async def retry(
    task_id: Annotated[str | None, ID] = None,
    /,
    *,
    status: list[Status] | None = None,
    since: Since = None,
    wait: Annotated[bool, WAIT] = False,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Send a task that has ended again, under a new id.

    routebook retry 3f9c2a
    routebook retry --status undeliverable --since 2h

    The second form leaves out tasks that have been retried, so it is safe to
    repeat; a retry that has itself ended with that status is sent again.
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

    async def load(result: Result) -> Outgoing | None:
        nonlocal skipped
        new_id = reruns.next_id(result.full_id)
        if await find_result(bus, new_id, whole=False):
            return None
        try:
            return await reruns.copy_of(bus, result, new_id)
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


async def feedback(
    task_id: Annotated[str, ID],
    /,
    *,
    agent: str,
    rerun: bool = False,
    teach: bool = False,
    json: Json = False,
    nats: Nats = NATS,
) -> None:
    """Record that a task went to the wrong agent.

    routebook feedback 3f9c2a --agent billing --rerun --teach

    Parameters
    ----------
    agent
        The agent that should have had it.
    rerun
        Also run the task there, once, under a new id.
    teach
        Also keep its text as a routing example, so that tasks like it go there.
    """
    async with nats.connect() as book:
        noted = await book.feedback(task_id, agent, rerun=rerun, teach=teach)
    if json:
        return print_json(noted)
    instead = f", not {noted.wrong}" if noted.wrong else ""
    say(one_line(f"Noted: {task_id} belonged with {noted.right}{instead}."))
    if noted.taught:
        say("Its text is now a routing example.")
    if noted.rerun_id:
        say(one_line(f"It runs there as {noted.rerun_id}; `routebook result` prints its answer."))
    return None


async def erase(
    task_id: Annotated[str | None, ID] = None,
    /,
    *,
    conversation: str | None = None,
    user_id: str | None = None,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Permanently overwrite a task's content and Result. Its decisions still replay and verify.

    Its retries and reruns are erased too. Copies at agents, at LLMs and in backups are out of
    reach.

    Parameters
    ----------
    conversation
        Erase every turn of this conversation.
    user_id
        Erase every task of this person; open ones are named, and the exit status is then 1.
        --user means the same, unless it goes with a password.
    """
    user_id, nats = person_in(user_id, nats)
    if sum(map(bool, (task_id, conversation, user_id))) != 1:
        raise InvalidInput("give a task's id, --conversation or --user-id, and only one of them")
    async with nats.connect() as book:
        erasure = await book.erase(task_id, conversation=conversation, user=user_id)
    if json:
        print_json(erasure)
    else:
        lines = [f"Erased {one_line(id)}" for id in erasure.task_ids]
        if erasure.duplicates:
            lines.append(f"Erased {count(erasure.duplicates, 'duplicate')} of others' tasks")
        say("\n".join(lines) or "Nothing was erased.")
    for open_id in erasure.open_task_ids:
        warn(f"Still open, so not erased: {one_line(open_id)}")
    if erasure.open_task_ids:
        warn("Wait for open tasks or cancel them, and then run this again.")
    warn_of_namesakes(erasure.same_id_elsewhere)
    return 1 if erasure.open_task_ids else 0


def warn_of_namesakes(user_ids: list[str]) -> None:
    for user_id in user_ids:
        warn(one_line(f"Left out: a producer has the same user_id; give --user-id {user_id}"))
