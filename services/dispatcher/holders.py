"""Lets the dispatcher that lost an attempt, and the one that took it over, agree on its outcome.

A dispatcher whose lease lapsed may only have been frozen or cut off. It then knows that it never
sent the message, or it is still waiting for the agent's answer.
"""

import asyncio
import time
from typing import Literal

from routebook.broker.bus import Bus, NoRespondersError, retry_forever
from routebook.routing.attempt import Signal, signal_from_holder
from routebook.schemas.dispatch import Assignment
from routebook.schemas.errors import Unreachable
from routebook.store.results import find_result, store_note_once

_SILENCE_S = 20.0  # how long a holder that is connected to NATS, but silent, may still be alive
_ASK_EVERY_S = 1.0


async def ask_first_holder(bus: Bus, assignment: Assignment) -> Signal:
    """Wait for as long as the first holder is, or may be, waiting for the agent."""
    assert assignment.first_holder
    answered_at = time.monotonic()
    while True:
        answer = await _ask(bus, *assignment.first_holder)
        if await retry_forever(lambda: find_result(bus, assignment.task_id, whole=False)):
            return Signal.RESULT_EXISTS
        if answer == "waiting":
            answered_at = time.monotonic()
        if signal := signal_from_holder(answer, time.monotonic() - answered_at > _SILENCE_S):
            return signal
        await asyncio.sleep(_ASK_EVERY_S)


async def settle(
    bus: Bus, task_id: str, attempt: int, outcome: Literal["undeliverable", "resent"]
) -> bool:
    """Claim one of two outcomes for the attempt, and return False if the other came first.

    Otherwise a first holder could store "undeliverable" while its successor sends the message
    again to an idempotent agent.
    """
    return await store_note_once(bus, task_id, f"outcome-{attempt}", outcome.encode())


async def _ask(bus: Bus, dispatcher: str, ticket: int) -> str | None:
    """Return the holder's `HolderAnswer`, or None if it is silent."""
    try:
        reply = await bus.request(bus.names.holder(dispatcher), b"%d" % ticket, timeout_s=2)
    except NoRespondersError:
        return "ended"
    except Unreachable:
        return None
    return reply.decode(errors="replace")
