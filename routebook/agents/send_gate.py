"""Holds messages back from an agent that may be failing.

A message that gets no A2A reply may have run, so its task ends unknown. Waiting loses nothing.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

_IDLE_S = 0.03  # without a call; after this long, the agent's last reply says too little
_FIRST_REPLY_S = 0.1  # an agent that is broken says so quickly, and one that works may take long
_HOLD_S = 5.0  # the longest that probes keep the next message from an agent that is failing
_PROBE_EVERY_S = 0.25


class SendGate:
    """One agent's gate. Call `wait` before sending a message, and send it inside `with gate`."""

    def __init__(self) -> None:
        self._losses = 0  # messages without an A2A reply, since the last reply to anything
        self._last_loss = ""  # its error code
        self._probing = asyncio.Lock()
        self._calls = 0
        self._busy_at = 0.0
        self._first_call: asyncio.TimerHandle | None = None  # while the others wait for it
        self._first_call_over = asyncio.Event()

    def __enter__(self) -> None:
        self._calls += 1

    def __exit__(self, *_: object) -> None:
        self._calls -= 1
        self._release()

    def note_reply(self) -> None:
        self._losses = 0
        self._release()

    def note_loss(self, code: str) -> None:
        self._losses, self._last_loss = self._losses + 1, code

    async def wait(
        self,
        is_probe_lost: Callable[[], Awaitable[bool]],
        sleep: Callable[[float], Awaitable[bool]],
        on_outage: Callable[[str], None],
    ) -> None:
        """Wait until a message may be sent, or `sleep` returns False.

        A burst to an idle agent begins with one message. After a lost message, the next waits until
        a probe gets an answer. Some agents fail every probe, so one goes ahead anyway every few
        seconds. If another message is lost during the wait, `on_outage` gets its error code.
        """
        if self._first_call:
            await self._first_call_over.wait()
        elif not self._calls and time.monotonic() > self._busy_at + _IDLE_S:
            self._first_call_over.clear()
            self._first_call = asyncio.get_running_loop().call_later(_FIRST_REPLY_S, self._release)
        if not self._losses:
            return
        async with self._probing:
            losses_before = self._losses
            with suppress(TimeoutError):
                async with asyncio.timeout(_HOLD_S):
                    while self._losses and await is_probe_lost():
                        if self._losses > losses_before:
                            on_outage(self._last_loss)
                        if not await sleep(_PROBE_EVERY_S):
                            return
                    self._losses = 0

    def _release(self) -> None:
        """Let the messages that wait for the first call go on."""
        self._busy_at = time.monotonic()
        if self._first_call:
            self._first_call.cancel()
            self._first_call = None
            self._first_call_over.set()
