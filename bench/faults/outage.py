"""One trust domain's agents are down for minutes, with a long queue behind one of them.

uv run python -m bench.faults.outage [--tasks 50000] [--seconds 600]
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from bench.faults.invariants import check
from bench.faults.load import Load
from bench.faults.site import Site
from routebook.client.asynchronous import open_client

_BATCH = 500
_PAUSE_S = 0.02
_USUAL_S = 20


async def time_others(load, label, period):
    """Time one task after another for an agent that is up, until `period` has been awaited."""
    times_ms, period = [], asyncio.ensure_future(period)
    while not period.done() or len(times_ms) < 20:
        began = time.monotonic()
        await load.ask("refunds", "partner")
        times_ms.append(1000 * (time.monotonic() - began))
        await asyncio.sleep(_PAUSE_S)
    await period
    cuts = statistics.quantiles(times_ms, n=100, method="inclusive")
    print(
        f"another agent's {len(times_ms):,} tasks, {label}: median {cuts[49]:.1f} ms, "
        f"p99 {cuts[98]:.1f} ms, most {max(times_ms):.0f} ms"
    )


async def queue_drained(book):
    while any(agent.queued for agent in await book.agents()):
        await asyncio.sleep(1)


async def run(site, tasks, seconds):
    await site.start()
    async with open_client(site.settings) as book:
        load, absent, usual_s = Load(book), site.agents[0], min(seconds, _USUAL_S)
        await time_others(load, "before", asyncio.sleep(usual_s))
        absent.kill()
        for start in range(0, tasks, _BATCH):
            await asyncio.gather(*(load.send("parcels") for _ in range(min(_BATCH, tasks - start))))
        await load.ask("refunds", "partner")  # so all before it have been routed
        print(f"queued: {sum(agent.queued for agent in await book.agents()):,}")
        await time_others(load, "during", asyncio.sleep(seconds))
        await absent.start()
        back_at = time.monotonic()
        await time_others(load, "while the queue drains", queue_drained(book))
        await load.drained()
        print(f"the queue was empty {time.monotonic() - back_at:.0f} s after the agent's return")
        await time_others(load, "after", asyncio.sleep(usual_s))
    found = await check(site, load)
    print(f"endings: {dict(found.endings)}; broken: {list(found.broken) or 'nothing'}")
    return not found.broken and set(found.endings) == {"completed"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=50_000)
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), copies=1) as site:
        sys.exit(not uvloop.run(run(site, options.tasks, options.seconds)))


if __name__ == "__main__":
    main()
