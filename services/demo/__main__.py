"""Runs the demo's agents on their own, until stopped."""

import asyncio
import signal
from contextlib import AsyncExitStack
from typing import Literal

import cyclopts

from routebook.schemas.errors import InvalidInput
from routebook.services.demo.netops import AGENTS


async def run_agents(
    *,
    host: str = "127.0.0.1",
    port: int = 9001,
    only: Literal["connectivity", "performance"] | None = None,
) -> None:
    """Run the demo's two A2A agents, whose answers are canned.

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
                server = await stack.enter_async_context(agent.server(host, port and port + offset))
            except InvalidInput as error:
                raise SystemExit(f"error: {error}") from None
            print(server.url, agent.name, flush=True)
        await stop.wait()


if __name__ == "__main__":
    cyclopts.run(run_agents)
