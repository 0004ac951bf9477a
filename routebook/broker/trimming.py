"""Removes the oldest messages of the log stream, which refuses purges and deletions.

NATS never lifts that refusal, but it does drop old messages when `max_msgs` is lowered. That limit
counts back from the stream's end, so the stream is closed meanwhile: its subject is replaced by
one that nobody publishes to. Appends wait, and are sent again.
"""

import asyncio
import secrets
from typing import Any

from routebook.broker.bus import Bus
from routebook.broker.streams import create_stream, stream_info

# A replica may apply the limit late, when the log has grown. It then drops only spare messages.
_SPARE_IN_A_CLUSTER = 1_000
_REPLICAS_S = 0.25
_FENCES_KEPT = 100


async def trim_log(bus: Bus, through: int) -> None:
    """Remove the messages up to that sequence. If it fails, `reopen_log` must follow."""
    stream, info = bus.names.log_stream, await bus.info(bus.names.log_stream)
    is_replicated = info["config"]["num_replicas"] > 1
    through -= _SPARE_IN_A_CLUSTER * is_replicated
    if info["state"]["first_seq"] > through or not _are_replicas_current(info):
        return  # the next archive removes them
    opened = _opened(bus, info["config"])
    closed = opened | {"subjects": [f"{bus.names.namespace}.internal.trim.{secrets.token_hex(8)}"]}
    await _update(bus, closed)
    await asyncio.sleep(_REPLICAS_S * is_replicated)
    info = await bus.info(stream)
    if (kept := info["state"]["last_seq"] - through) > 0 and _are_replicas_current(info):
        await _update(bus, closed | {"max_msgs": kept, "discard": "old"})
        await _update(bus, closed)
        await asyncio.sleep(_REPLICAS_S * is_replicated)
    await _update(bus, opened)


async def reopen_log(bus: Bus, config: dict[str, Any]) -> None:
    """Open the log stream if `config` shows that a trim was interrupted.

    That trim's process may only be frozen, and its limit would drop too much once the log has
    grown. So another stream takes the subject that its requests name, and NATS refuses them.
    """
    if not (closed := [each for each in config["subjects"] if ".internal.trim." in each]):
        return
    await _update(bus, _opened(bus, config))
    fence = f"{bus.names.log_stream}_FENCE"
    if info := await stream_info(bus, fence):
        subjects = [*dict.fromkeys(info["config"]["subjects"] + closed)][-_FENCES_KEPT:]
        await _update(bus, info["config"] | {"subjects": subjects})
    else:
        await create_stream(bus, fence, {"subjects": closed, "max_msg_size": 1, "max_bytes": 1})


def _opened(bus: Bus, config: dict[str, Any]) -> dict[str, Any]:
    return config | {"subjects": [bus.names.log], "max_msgs": -1, "discard": "new"}


def _are_replicas_current(info: Any) -> bool:
    replicas = info.get("cluster", {}).get("replicas", ())
    return all(each["current"] and not each.get("offline") for each in replicas)


async def _update(bus: Bus, config: dict[str, Any]) -> None:
    await bus.api(f"STREAM.UPDATE.{config['name']}", config, timeout_s=60)
