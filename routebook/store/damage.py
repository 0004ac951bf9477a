"""Notices when the streams, the log and the key folder disagree about the past.

A coordinator that led on such a store could run finished tasks again, or skip accepted ones. Each
check returns findings: sentences for the operator. `repair.py` deals with them.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from routebook.broker.bus import Bus, NoRespondersError, NoStream, Stored
from routebook.broker.consumer import each_message
from routebook.broker.streams import is_single_server, object_stream, stream_info
from routebook.routing.state import State
from routebook.schemas.errors import DamagedLog, Refused, Unreachable
from routebook.schemas.messages import Decision, Result, decode_decision
from routebook.schemas.subjects import Names, key_of
from routebook.store.archive.baseline import ArchivedMeanwhile
from routebook.store.batches import Chain
from routebook.store.keys import has_led, has_led_as_0_1_0, has_secret, missing_keys
from routebook.store.reader import read_log
from routebook.store.results import decode_result

_TRIES = 3  # a cluster that is choosing a leader can answer wrongly for a moment
_LAG_S = 5  # a consumer on a replica can be ahead of its stream's leader
_POLL_S = 0.1


class NeedsRepair(DamagedLog):
    def __init__(self, findings: list[str]) -> None:
        super().__init__(
            f"{'; '.join(findings)}. Tasks could run twice or be lost, so this coordinator refuses "
            "to lead. Restore a whole backup, or run `routebook repair` to see what can be done"
        )


def journal_stream(names: Names) -> str:
    """The stream that exists only while a repair is unfinished."""
    return f"{names.log_stream}_REPAIR"


async def refuse_if_damaged(bus: Bus, check: Callable[[], Awaitable[list[str]]]) -> None:
    """Raise `NeedsRepair` if `check` finds something several times in a row."""
    for _ in range(_TRIES):
        if not (findings := await check()):
            return
        await asyncio.sleep(0.05 if is_single_server(bus) else 0.5)
    raise NeedsRepair(findings)


async def check_before_start(bus: Bus, keys_folder: Path) -> list[str]:
    """Look at the store before any stream or key is made. Raises `WrongKeys`."""
    # The folder is read first: a coordinator marks it only after its first append.
    was_used = await is_folder_used(bus, keys_folder)
    if unfinished := await unfinished_repair(bus):
        return unfinished
    if await _has_batches(bus, Chain()):
        if not has_secret(keys_folder):
            raise missing_keys(keys_folder)
        return await deleted_streams(bus)
    if was_used:
        return [empty_log(bus, keys_folder)]
    return await signs_of_lost_events(bus, State(), Chain())


async def check_before_leading(bus: Bus, state: State, chain: Chain) -> list[str]:
    """Compare the streams with the log, which has been read up to `chain`."""
    findings = await unfinished_repair(bus) or await lost_messages(bus, state, chain)
    if findings and not await _has_batches(bus, chain):
        return findings
    return await signs_of_lost_events(bus, state, chain)


def empty_log(bus: Bus, keys_folder: Path) -> str:
    return (
        f"the log of the namespace {bus.names.namespace} is gone or empty, although the keys in "
        f"{keys_folder} have been used for one"
    )


async def is_folder_used(bus: Bus, keys_folder: Path) -> bool:
    """Whether the key folder shows that this namespace once had a log."""
    if has_led(keys_folder, bus.names.namespace):
        return True
    if not has_led_as_0_1_0(keys_folder):
        return False
    with suppress(Refused):
        logs = (await bus.api("STREAM.NAMES", {"subject": "*.log"}))["streams"] or ()
        return not set(logs) - {bus.names.log_stream}
    return False


async def is_led(bus: Bus) -> bool:
    """Whether a leader is connected, even one that does not answer."""
    return await ping_leader(bus) is not False


async def ping_leader(bus: Bus, timeout_s: float = 1) -> bool | None:
    """Return whether there is a leader, or None if one is connected but does not answer."""
    try:
        await bus.request(bus.names.leader, b"", timeout_s=timeout_s)
    except NoRespondersError:
        return False
    except Unreachable:
        return None
    return True


async def unfinished_repair(bus: Bus) -> list[str]:
    has_journal = await stream_info(bus, journal_stream(bus.names))
    return ["a repair has not finished"] if has_journal else []


async def deleted_streams(bus: Bus) -> list[str]:
    """Find deleted streams, among those that cannot be rebuilt from the log."""
    names = bus.names
    bodies = object_stream(names.body_bucket)
    streams = (names.log_stream, names.task_stream, names.result_stream, names.note_stream, bodies)
    return [_deleted(stream) for stream in streams if not await stream_info(bus, stream)]


async def lost_messages(bus: Bus, state: State, chain: Chain) -> list[str]:
    """Find streams that no longer hold what the log has read from them. It takes four requests."""
    names, findings = bus.names, []
    # A leader's state moves on while the streams are asked, so these are read first.
    tasks_read, last_task_at, finished = state.tasks_read, state.last_task_at, state.results_kept
    read = {
        names.log_stream: chain.sequence,
        names.task_stream: tasks_read,
        names.result_stream: state.results_read,
    }
    streams: dict[str, Any] = {}
    for stream, sequence in read.items():
        if not (info := await _info_once_reached(bus, stream, sequence)):
            findings.append(_deleted(stream))
        elif (end := info["state"]["last_seq"]) < sequence:
            findings.append(
                f"the stream {stream} has lost messages: it ends at {end:,}, not at {sequence:,}"
            )
        else:
            streams[stream] = info["state"]
    if (tasks := streams.get(names.task_stream)) and tasks_read:
        last = await bus.get(names.task_stream, tasks_read)
        if last and last.time_ms != last_task_at:
            findings.append(f"the stream {names.task_stream} has been replaced")
        elif min(tasks["first_seq"] - 1, tasks_read) > state.task_messages_removed:
            findings.append(f"the stream {names.task_stream} has lost its oldest messages")
    if (results := streams.get(names.result_stream)) and results.get("num_subjects", 0) < finished:
        findings.append(f"the stream {names.result_stream} has lost Results of finished tasks")
    return findings


async def _info_once_reached(bus: Bus, stream: str, sequence: int) -> Any:
    """Return `stream_info`. The leader of a replicated stream gets time to reach `sequence`."""
    give_up_at = time.monotonic() + _LAG_S
    while info := await stream_info(bus, stream):
        may_lag = info["config"]["num_replicas"] > 1 and time.monotonic() < give_up_at
        if info["state"]["last_seq"] >= sequence or not may_lag:
            break
        await asyncio.sleep(_POLL_S)
    return info


async def signs_of_lost_events(bus: Bus, state: State, chain: Chain) -> list[str]:
    """Find gaps in the log, or Results and Decisions from after its end."""
    findings = await _beyond_the_log(bus, state, chain)
    # If the log has grown meanwhile, these are another leader's work, and not damage.
    return findings if findings and not await _has_batches(bus, chain) else []


async def log_has_gaps(bus: Bus) -> bool:
    """Whether the log stream lacks a message after its first."""
    if not (info := await stream_info(bus, bus.names.log_stream)):
        return False
    end = info["state"]["last_seq"]
    is_end_gone = end > 0 and not await bus.get(bus.names.log_stream, end)
    return is_end_gone or info["state"].get("num_deleted", 0) > 0


async def _beyond_the_log(bus: Bus, state: State, chain: Chain) -> list[str]:
    names = bus.names
    if await log_has_gaps(bus):
        return [f"the stream {names.log_stream} has lost messages"]
    ends = f"the log ends at position {chain.position:,}" if chain.position else "the log is empty"
    accounted = max(state.tasks_read, state.in_doubt_through)
    async with aclosing(each_message(bus, names.result_stream, state.results_read)) as messages:
        async for message in messages:
            if (result := result_in(names, message)) and not _is_expected(state, result, accounted):
                return [f"{ends}, and {names.result_stream} holds Results that came later"]
    tasks = await stream_info(bus, names.task_stream)
    has_unread = not tasks or tasks["state"]["last_seq"] > accounted
    async with aclosing(each_message(bus, names.decision_stream, state.decisions)) as messages:
        async for message in messages:
            decision = decision_in(message)
            is_later = decision and decision.position > chain.position
            if decision and is_later and (has_unread or decision.full_id in state.tasks):
                return [f"{ends}, and {names.decision_stream} holds Decisions that came later"]
    return []


def _is_expected(state: State, result: Result, tasks_accounted: int) -> bool:
    """Whether the log has read the Result's task and, if an agent gave it, has dispatched it."""
    task = state.tasks.get(result.full_id)
    if task and result.task_sequence == task.sequence and result.started_at:
        return bool(task.ticket or task.closed)
    return result.task_sequence <= tasks_accounted


def result_in(names: Names, message: Stored) -> Result | None:
    """Return the Result in a message of the result stream, or None if the message is foreign."""
    with suppress(ValueError, RecursionError):
        result = decode_result(message.data)
        if message.subject == names.results(key_of(result.full_id)):
            return result
    return None


def decision_in(message: Stored) -> Decision | None:
    with suppress(ValueError, RecursionError):
        if (decision := decode_decision(message.data)).task_id:
            return decision
    return None


async def _has_batches(bus: Bus, after: Chain) -> bool:
    try:
        async with aclosing(read_log(bus, replace(after))) as batches:
            return await anext(batches, None) is not None
    except NoStream:
        return False
    except (DamagedLog, ArchivedMeanwhile):
        return True


def _deleted(stream: str) -> str:
    return f"the stream {stream} has been deleted"
