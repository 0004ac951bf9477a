"""Runs coroutines for blocking code, whether or not its own thread has an event loop running."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from routebook.schemas.clock import SIGNAL_CHECK_S
from routebook.schemas.errors import InvalidInput

T = TypeVar("T")


class LoopThread:
    """An event loop in a thread of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="routebook", daemon=True)
        self._thread.start()
        self._process_id = os.getpid()

    def check_caller(self) -> None:
        """Raise if a call from here would wait for ever."""
        if os.getpid() != self._process_id:
            raise InvalidInput("this object was made before a fork; make a new one in this process")
        if threading.current_thread() is self._thread:
            raise InvalidInput(
                "a blocking method was called from a callback such as on_progress; "
                "call it from another thread"
            )

    def run(self, step: Coroutine[Any, Any, T]) -> T:
        try:
            self.check_caller()
        except InvalidInput:
            step.close()
            raise
        future = asyncio.run_coroutine_threadsafe(step, self._loop)
        try:
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(SIGNAL_CHECK_S)
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        # Leaving the Runner cancels what other threads still wait for, and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
