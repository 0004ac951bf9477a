"""Runs the demo's agents on their own, until stopped."""

import asyncio
import signal
from contextlib import AsyncExitStack
from typing import Literal

from routebook.services.demo.canned import serve
from routebook.services.demo.netops import AGENTS


async def run_agents(
    *,
    host: str = "127.0.0.1",
    port: int = 9001,
    only: Literal["connectivity", "performance"] | None = None,
) -> None:
    """Runs the demo's two A2A agents, whose answers are canned.

    Parameters
    ----------
    host
        The address to listen on.
    port
        The first agent's port; the second takes the next. 0 takes free ones.
    only
        Run just this agent.
    """
    agents = [agent for agent in AGENTS if agent.name.lower().startswith(only or "")]
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        for offset, agent in enumerate(agents):
            try:
                url = await stack.enter_async_context(serve(agent, host, port and port + offset))
            except OSError as error:
                raise SystemExit(f"error: {error.strerror}; stop what uses that port") from None
            print(url, agent.name, flush=True)
        await stop.wait()
