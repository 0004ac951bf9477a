"""A call that cannot work gets an error that names the cause, and never waits for ever."""

import asyncio
import os
import subprocess
import sys
from contextlib import closing
from datetime import timedelta

import msgspec
import pytest

import routebook
from routebook.client.loop_thread import LoopThread
from routebook.schemas.messages import Progress
from routebook.schemas.subjects import key_of
from tests.support.waiting import eventually


async def test_a_timeout_or_a_time_of_the_wrong_type_is_refused(book, desk):
    with pytest.raises(routebook.InvalidInput, match="number of seconds"):
        await book.ask("x", timeout=timedelta(seconds=5))
    with pytest.raises(routebook.InvalidInput, match="number of seconds"):
        await book.publish("x", timeout="5s")
    with pytest.raises(routebook.InvalidInput, match="since is '1h'"):
        await anext(book.results(since="1h"))
    assert await desk.bus.last_sequence(desk.bus.names.task_stream) == 0


async def test_on_progress_may_be_a_coroutine_function(book, desk):
    seen = []

    async def note(progress):
        seen.append(progress)

    asking = asyncio.create_task(book.ask("x", id="a", on_progress=note))
    [message] = await desk.tasks(1)
    progress = Progress("a", "agent", "chunk", text="half")
    await desk.bus.tell(desk.bus.names.progress(key_of("a")), msgspec.json.encode(progress))
    await eventually(lambda: seen == [progress])
    await desk.answer(message)
    await asking


def test_a_blocking_call_from_a_callback_or_after_a_fork_is_refused(monkeypatch):
    async def callback():
        loop.run(asyncio.sleep(0))

    with closing(LoopThread()) as loop:
        with pytest.raises(routebook.InvalidInput, match="from a callback"):
            loop.run(callback())
        with monkeypatch.context() as forked:
            forked.setattr(os, "getpid", os.getppid)
            with pytest.raises(routebook.InvalidInput, match="before a fork"):
                loop.run(asyncio.sleep(0))


# The loop's thread takes the signal, so the main thread's wait is not interrupted.
INTERRUPTED_CALL = """
import asyncio, signal, sys, threading
from routebook.client.loop_thread import LoopThread

async def step():
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "wait":
        await asyncio.sleep(0.01)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    await asyncio.Future()

try:
    LoopThread().run(step())
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_ends_a_blocking_call_whichever_thread_takes_the_signal():
    words = [sys.executable, "-c", INTERRUPTED_CALL]
    assert subprocess.check_output(words, text=True, timeout=60) == "interrupted\n"
