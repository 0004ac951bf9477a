"""A namespace's streams and buckets.

None has an age limit or discards old messages: that could remove an open task or an unread Result.
"""

from contextlib import suppress
from typing import Any

from routebook.broker.bus import Bus, NoStream, Stored
from routebook.broker.runs import ONE_FLUSH_SINCE
from routebook.schemas.errors import InvalidConfig, Refused, Unreachable
from routebook.schemas.limits import MIB, TASK_BYTES
from routebook.schemas.subjects import Names


def object_stream(bucket: str) -> str:
    return f"OBJ_{bucket}"


def stream_configs(names: Names) -> dict[str, dict[str, Any]]:
    buckets = {
        object_stream(bucket): {
            "subjects": [f"$O.{bucket}.C.>", f"$O.{bucket}.M.>"],
            "allow_rollup_hdrs": True,
            "allow_direct": True,
        }
        for bucket in (names.body_bucket, names.snapshot_bucket)
    }
    return {
        names.log_stream: {"subjects": [names.log], "deny_delete": True, "deny_purge": True},
        names.decision_stream: {"subjects": [names.decisions(">")]},
        names.result_stream: {
            "subjects": [names.results("*")],
            "republish": {"src": names.results("*"), "dest": names.stored("{{wildcard(1)}}")},
        },
        names.note_stream: {"subjects": [names.notes("*", ">")]},
        **buckets,
        # Last, so that no task is accepted before there is a place for its Result.
        names.task_stream: {
            "subjects": [names.tasks(), names.tasks(">")],
            "max_msg_size": TASK_BYTES,
        },
    }


async def declare(bus: Bus, replicas: int) -> None:
    """Makes the streams that are missing."""
    _check_server(bus, replicas)
    for name, particular in stream_configs(bus.names).items():
        try:
            await bus.api(f"STREAM.INFO.{name}")
        except NoStream:
            config = {"name": name, "storage": "file", "discard": "new", "num_replicas": replicas}
            if name == bus.names.decision_stream and _version(bus) >= ONE_FLUSH_SINCE:
                config["allow_atomic"] = True
            try:
                await bus.api(f"STREAM.CREATE.{name}", config | particular)
            except Refused:
                # Another coordinator may have made it meanwhile, with other replicas.
                with suppress(NoStream):
                    await bus.info(name)
                    continue
                raise


async def set_replicas(bus: Bus, replicas: int) -> None:
    _check_server(bus, replicas)
    for name in stream_configs(bus.names):
        config = (await bus.info(name))["config"]
        if config["num_replicas"] != replicas:
            await bus.api(f"STREAM.UPDATE.{name}", config | {"num_replicas": replicas})


async def read_task(bus: Bus, sequence: int) -> Stored | None:
    """None only if it was deleted. A server that lags also says that it has no such message."""
    stream = bus.names.task_stream
    if stored := await bus.get(stream, sequence):
        return stored
    if await bus.last_sequence(stream) < sequence:
        raise Unreachable(f"{stream} has not reached message {sequence}")
    return await bus.get(stream, sequence)


async def set_accepting(bus: Bus, accepting: bool) -> None:
    """Shuts the task stream by lending its subjects to a stream that refuses every message.

    Lowering a limit would not do: each copy of a stream meets the change at another moment, and
    then drops tasks that the others keep. Safe to repeat from any point.
    """
    names = bus.names
    subjects = stream_configs(names)[names.task_stream]["subjects"]
    wanted = subjects if accepting else [names.shut]
    config = (await bus.info(names.task_stream))["config"]
    if config["subjects"] != wanted:
        if accepting:
            with suppress(NoStream):
                await bus.api(f"STREAM.DELETE.{names.shut_stream}")
        await bus.api(f"STREAM.UPDATE.{names.task_stream}", config | {"subjects": wanted})
    if not accepting:
        refusing = {"storage": "memory", "discard": "new", "max_msg_size": 1, "max_bytes": 1}
        with suppress(Refused, Unreachable):  # without it, tasks get no answer at all
            await bus.api(
                f"STREAM.CREATE.{names.shut_stream}",
                {"name": names.shut_stream, "subjects": subjects, **refusing},
            )


def _version(bus: Bus) -> tuple[int, int]:
    version = bus.connection.connected_server_version
    return version.major, version.minor


def _check_server(bus: Bus, replicas: int) -> None:
    major, minor = _version(bus)
    clustered = "cluster" in bus.connection._server_info  # nats-py has no public way to it
    if replicas > 1 and not clustered:
        raise InvalidConfig(f"storage.replicas is {replicas}, but NATS is a single server; use 1")
    if clustered and (major, minor) < (2, 10):
        raise Refused(
            f"a cluster of nats-server {major}.{minor} does not keep the "
            "guarantees that Routebook needs; use 2.10 or later"
        )
    if bus.connection.max_payload < MIB:
        raise Refused("the NATS server's max_payload is under 1 MiB; raise it to at least that")


async def stored_bytes(bus: Bus) -> int:
    infos = [await bus.info(name) for name in stream_configs(bus.names)]
    return sum(info["state"]["bytes"] for info in infos)
