"""Holds many tasks for a reviewer, and times other tasks, the list, and a takeover.

python -m bench.faults.held --tasks 100000
"""

import argparse
import asyncio
import signal
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from bench.faults.load import Load
from bench.faults.outage import time_others
from bench.faults.site import Site
from routebook.client.asynchronous import open_client

_BATCH = 500


async def timed(label, request):
    began = time.monotonic()
    answer = await request
    print(f"{label}: {1000 * (time.monotonic() - began):,.0f} ms", flush=True)
    return answer


async def run(site, tasks, seconds):
    await site.start()
    async with open_client(site.settings) as book:
        load = Load(book)
        await time_others(load, "before", asyncio.sleep(seconds))
        for start in range(0, tasks, _BATCH):
            await asyncio.gather(*(load.send("payouts") for _ in range(min(_BATCH, tasks - start))))
        while (await book.status()).held_tasks < tasks:
            await asyncio.sleep(0.5)
        await time_others(load, f"with {tasks:,} held", asyncio.sleep(seconds))
        page = await timed("the first page", book.review())
        await timed("a page near the end", book.review(after=tasks - 100))
        await timed("one approval", book.approve(page.tasks[0].task_id))
        site.leader.kill()
        page = await timed("the first page after the leader is killed", book.review())
        await time_others(load, "after the takeover", asyncio.sleep(seconds))
    print(f"still held: {page.total:,}")
    return page.total == tasks - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=10, help="for each timing of other tasks")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children die too
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
        sys.exit(not uvloop.run(run(site, options.tasks, options.seconds)))


if __name__ == "__main__":
    main()
