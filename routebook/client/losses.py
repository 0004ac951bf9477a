"""Finds out whether a task that a client waits for can still get a Result."""

from collections.abc import Collection
from contextlib import aclosing

from routebook.broker.bus import Bus
from routebook.broker.consumer import each_message
from routebook.broker.streams import stream_info
from routebook.schemas.events import Finished, Received
from routebook.schemas.subjects import id_of_message, key_of
from routebook.schemas.tasks import InvalidTask, parse_task
from routebook.store.archive.baseline import read_mark
from routebook.store.damage import is_led
from routebook.store.reader import read_log
from routebook.store.states import load_state


async def why_lost(bus: Bus, keys: Collection[str], accepted: Collection[str]) -> dict[str, str]:
    """Return the cause for each key whose Result will never come, unless it is stored by now.

    `accepted` holds the keys of tasks that NATS is known to have acknowledged. The cheap
    questions come first, so the whole log is read only if something has been lost.
    """
    tasks_gone = await _count_gone(bus, bus.names.task_stream)
    results_gone = await _count_gone(bus, bus.names.result_stream)
    if not (tasks_gone or results_gone) and await is_led(bus):
        return {}
    state = await load_state(bus)
    suspects = set(keys) - set(map(key_of, state.tasks))
    results = await stream_info(bus, bus.names.result_stream)
    result_count = results["state"].get("num_subjects", 0) if results else 0
    lost_tasks = tasks_gone > state.task_messages_removed
    lost_results = result_count < state.results_kept
    if not (lost_tasks or lost_results or (tasks_gone and suspects & set(accepted))):
        return {}
    # The stream is read before the log, so a task that is read in between is found in one of them.
    if suspects:
        suspects -= await _unread_keys(bus, state.tasks_read)
    if not suspects:
        return {}
    causes = {
        key: "it was deleted from NATS before a coordinator read it, so it has not run"
        if key in accepted
        else "the log does not know it, and accepted tasks have been deleted from NATS unread"
        for key in suspects
        if lost_tasks or (key in accepted and not state.archive.position)
    }
    async with aclosing(read_log(bus, (await read_mark(bus)).chain())) as batches:
        async for batch, _ in batches:
            for event in batch.events:
                if isinstance(event, Received):
                    causes.pop(key_of(event.task), None)
                elif isinstance(event, Finished) and (key := key_of(event.task)) in suspects:
                    causes[key] = f"it ended `{event.status}`, and its Result was deleted from NATS"
    return causes


async def _count_gone(bus: Bus, stream: str) -> int:
    info = await stream_info(bus, stream)
    return int(info["state"]["last_seq"] - info["state"]["messages"]) if info else 0


async def _unread_keys(bus: Bus, after: int) -> set[str]:
    keys = set()
    async with aclosing(each_message(bus, bus.names.task_stream, after)) as messages:
        async for message in messages:
            try:
                task_id = parse_task(message.data).id
            except InvalidTask as error:
                task_id = error.task_id
            _, sender = bus.names.split_sender(message.subject)
            keys.add(key_of(id_of_message(task_id, message.sequence, message.time_ms, sender)))
    return keys
