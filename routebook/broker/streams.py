"""A namespace's streams and buckets.

No stream discards old messages, since that could remove an open task or an unread Result.
"""

from contextlib import suppress
from typing import Any

from routebook.broker.bulk import publish_in_sequence, shares_flushes
from routebook.broker.bus import Bus, Conflict, MaxBytesRequired, NoStream, Stored
from routebook.schemas.errors import InvalidConfig, Refused, Unreachable
from routebook.schemas.limits import MIB, TASK_BYTES
from routebook.schemas.subjects import Names

PADDING = "=padding"  # the last token of a padding message's subject; no route or key is like it

_PADDING_AT_ONCE = 1000
_SPARE_SHARES = 8  # left for a repair, and for the account's other streams
_UNLIMITED_ACCOUNT_BYTES = 4096 * MIB


def object_stream(bucket: str) -> str:
    return f"OBJ_{bucket}"


def stream_configs(names: Names) -> dict[str, dict[str, Any]]:
    buckets = {
        object_stream(bucket): {
            "subjects": [f"$O.{bucket}.C.>", f"$O.{bucket}.M.>"],
            "allow_direct": True,
        }
        for bucket in (names.body_bucket, names.snapshot_bucket, names.archive_bucket)
    }
    return {
        names.log_stream: {"subjects": [names.log], "deny_delete": True, "deny_purge": True},
        names.decision_stream: {"subjects": [names.decisions(">")]},
        names.result_stream: {
            "subjects": [names.results("*")],
            "republish": {"src": names.results("*"), "dest": names.stored("{{wildcard(1)}}")},
        },
        names.note_stream: {"subjects": [names.notes("*", ">")]},
        names.example_stream: {"subjects": [names.examples(">")]},
        **buckets,
        # Last, so that no task is accepted before there is a place for its Result.
        names.task_stream: {
            "subjects": [names.tasks(), names.tasks(">"), names.children(">")],
            "max_msg_size": TASK_BYTES,
        },
    }


async def declare(bus: Bus, replicas: int) -> None:
    """Make the streams that are missing."""
    _check_server(bus, replicas)
    batched = bus.names.task_stream, bus.names.decision_stream, bus.names.result_stream
    for name, config in stream_configs(bus.names).items():
        if name in batched and shares_flushes(bus):
            config["allow_atomic"] = True
        if not await stream_info(bus, name):
            await create_stream(bus, name, config | {"num_replicas": replicas})


async def stream_info(bus: Bus, name: str) -> Any:
    """Return the stream's configuration and state, or None if it does not exist."""
    try:
        return await bus.info(name)
    except NoStream:
        return None


async def create_stream(bus: Bus, name: str, config: dict[str, Any]) -> None:
    config = {"name": name, "storage": "file", "discard": "new"} | config
    try:
        try:
            await bus.api(f"STREAM.CREATE.{name}", config)
        except MaxBytesRequired:
            max_bytes = await _size_limit(bus, name, config.get("num_replicas", 1))
            await bus.api(f"STREAM.CREATE.{name}", config | {"max_bytes": max_bytes})
    except Refused as error:
        # Another coordinator may have made it meanwhile, with other replicas.
        if not await stream_info(bus, name):
            raise Refused(f"cannot make the stream {name}: {error}") from None


async def delete_stream(bus: Bus, name: str) -> None:
    with suppress(NoStream):
        await bus.api(f"STREAM.DELETE.{name}")


async def _size_limit(bus: Bus, name: str, replicas: int) -> int:
    """Return the stream's share of the storage that the account has not promised to others."""
    account = await bus.api("INFO")
    tier = account.get("tiers", {}).get(f"R{replicas}")
    usage, ours = tier or account, stream_configs(bus.names)
    limits, names = usage["limits"], bus.names
    total = limits["max_storage"] if limits["max_storage"] > 0 else _UNLIMITED_ACCOUNT_BYTES
    large = (
        names.task_stream,
        names.result_stream,
        names.log_stream,
        object_stream(names.body_bucket),
    )
    shares = {stream: 4 if stream in large else 1 for stream in ours} | {"": _SPARE_SHARES}
    unmade = [stream for stream in ours if stream != name and not await stream_info(bus, stream)]
    share = shares.get(name, 1)
    free = (total - usage.get("reserved_storage", 0)) // (1 if tier else replicas)
    size = free * share // (share + sum(shares[stream] for stream in (*unmade, "")))
    most = limits.get("storage_max_stream_bytes", 0)
    return max(1, int(min(size, most) if most > 0 else size))


async def pad_stream(bus: Bus, stream: str, subject: str, through: int) -> None:
    """Advance the stream's last sequence to `through`, so that no used sequence is used again."""
    while (last := await bus.last_sequence(stream)) < through:
        with suppress(Conflict):
            run = [(subject, b"")] * min(through - last, _PADDING_AT_ONCE)
            await publish_in_sequence(bus, run, last, atomic=False)
    await bus.api(f"STREAM.PURGE.{stream}", {"filter": subject})


async def set_replicas(bus: Bus, replicas: int) -> None:
    _check_server(bus, replicas)
    for name in stream_configs(bus.names):
        config = (await bus.info(name))["config"]
        if config["num_replicas"] != replicas:
            await bus.api(f"STREAM.UPDATE.{name}", config | {"num_replicas": replicas})


async def read_task(bus: Bus, sequence: int) -> Stored | None:
    """Return a task's message, or None if it was deleted. Raises if the server only lags."""
    return await read_message(bus, bus.names.task_stream, sequence)


async def read_message(bus: Bus, stream: str, sequence: int) -> Stored | None:
    if stored := await bus.get(stream, sequence):
        return stored
    await check_reached(bus, stream, sequence)
    return await bus.get(stream, sequence)


async def check_reached(bus: Bus, stream: str, sequence: int) -> None:
    """Raise `Unreachable` unless the stream's leader has stored the messages up to `sequence`.

    In a cluster, a consumer can deliver a message before then. Until then, "not found" from the
    leader proves nothing.
    """
    if await bus.last_sequence(stream) < sequence:
        raise Unreachable(f"{stream} has not reached message {sequence}; try again")


async def set_accepting(bus: Bus, accepting: bool) -> None:
    """Open or close the task stream. This is safe to repeat from any point.

    While it is closed, its subjects belong to another stream, which refuses every message. Lowering
    a limit would not work: each replica applies the change at a different moment, and then drops
    tasks that the others keep.
    """
    names = bus.names
    subjects = [names.tasks(), names.tasks(">")]
    wanted = [*(subjects if accepting else [names.shut]), names.children(">")]
    config = (await bus.info(names.task_stream))["config"]
    if config["subjects"] != wanted:
        if accepting:
            await delete_stream(bus, names.shut_stream)
        await bus.api(f"STREAM.UPDATE.{names.task_stream}", config | {"subjects": wanted})
    if not accepting:
        refusing = {"subjects": subjects, "max_msg_size": 1, "max_bytes": 1}
        with suppress(Refused, Unreachable):  # without it, tasks get no answer at all
            try:
                await create_stream(bus, names.shut_stream, refusing | {"storage": "memory"})
            except Refused:  # the account has no memory storage
                await create_stream(bus, names.shut_stream, refusing)


def is_single_server(bus: Bus) -> bool:
    """Whether JetStream is known to run on one server. nats-py has no public way to ask."""
    return not bus.js_domain and "cluster" not in bus.connection._server_info


def _check_server(bus: Bus, replicas: int) -> None:
    version = bus.connection.connected_server_version
    major, minor = version.major, version.minor
    if replicas > 1 and is_single_server(bus):
        raise InvalidConfig(f"storage.replicas is {replicas}, but NATS is a single server; use 1")
    if not (is_single_server(bus) or bus.js_domain) and (major, minor) < (2, 10):
        raise Refused(
            f"a cluster of nats-server {major}.{minor} does not keep the "
            "guarantees that Routebook needs; use 2.10 or later"
        )
    if bus.connection.max_payload < MIB:
        raise Refused("the NATS server's max_payload is under 1 MiB; raise it to at least that")


async def stream_infos(bus: Bus) -> list[Any]:
    return [info for name in stream_configs(bus.names) if (info := await stream_info(bus, name))]


async def stored_bytes(bus: Bus) -> int:
    return sum(info["state"]["bytes"] for info in await stream_infos(bus))
