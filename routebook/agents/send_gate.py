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
        self.is_failing = False  # the last message got no A2A reply, and no probe has since
        self._probing = asyncio.Lock()
        self._calls = 0
        self._busy_at = 0.0
        self._first_call: asyncio.TimerHandle | None = None  # while the others wait for it
        self._first_replied = asyncio.Event()

    def __enter__(self) -> None:
        self._calls += 1

    def __exit__(self, *_: object) -> None:
        self._calls -= 1
        self.note_reply()

    def note_reply(self) -> None:
        """Let the messages that wait for the first one go on."""
        self._busy_at = time.monotonic()
        if self._first_call:
            self._first_call.cancel()
            self._first_call = None
            self._first_replied.set()

    async def wait(
        self,
        is_probe_lost: Callable[[], Awaitable[bool]],
        sleep: Callable[[float], Awaitable[bool]],
    ) -> bool:
        """Wait until a message may be sent, or `sleep` returns False.

        A burst to an idle agent begins with one message. After a lost message, the next waits until
        a probe gets an answer. Some agents fail every probe, so one goes ahead anyway every few
        seconds. Return True for that one.
        """
        if self._first_call:
            await self._first_replied.wait()
        elif not self._calls and time.monotonic() > self._busy_at + _IDLE_S:
            self._first_replied.clear()
            loop = asyncio.get_running_loop()
            self._first_call = loop.call_later(_FIRST_REPLY_S, self.note_reply)
        if not self.is_failing:
            return False
        async with self._probing:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HOLD_S):
                    while self.is_failing and await is_probe_lost():
                        if not await sleep(_PROBE_EVERY_S):
                            return False
                    self.is_failing = False
        return self.is_failing
