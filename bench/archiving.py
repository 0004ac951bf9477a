"""Memory and the time of a restart, with regular archiving, at two sizes a factor of ten apart.

    uv run python -m bench.archiving [--tasks 5000000] [--every 100000]

The site and the tasks are those of `bench.memory`. After every `--every` tasks it runs
`routebook archive --before now --with-content`. At each size it waits for the server to drop its
read cache, notes the memory, and then kills and restarts the coordinator three times.
"""

import argparse
import asyncio
import resource
import statistics
import subprocess
import time
from contextlib import ExitStack

import uvloop

import routebook
from bench.memory import Site, drain, publish
from bench.system import ROUTEBOOK, cpu_s
from routebook.broker.connection import NatsSettings, open_bus

CACHE_EXPIRY_S = 15
RESTARTS = 3


def archive(site):
    """Return the CPU time that the command took."""
    words = [*ROUTEBOOK, "archive", site.folder / "archive", "--before", "now", "--with-content"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*words, "--nats", site.url], cwd=site.folder, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


async def measure(site, book, count, archiving_s):
    await asyncio.sleep(CACHE_EXPIRY_S)
    await site.note(f"{count:,} tasks are archived", book)
    restarts = []
    for _ in range(RESTARTS):
        began = time.monotonic()
        await site.kill_and_restart_coordinator()
        restarts.append((time.monotonic() - began, cpu_s(site.parts["coordinator"])))
    await site.note("A new coordinator is ready", book)
    clock_s, restart_cpu_s = map(statistics.median, zip(*restarts, strict=True))
    size_mb = sum(path.stat().st_size for path in (site.folder / "archive").iterdir()) / 1e6
    print(
        f"A restart: {clock_s:.2f} s, and {restart_cpu_s:.2f} s of CPU. "
        f"The archive: {size_mb:.1f} MB, for {archiving_s:.0f} s of the command's CPU.",
        flush=True,
    )


async def main(site, options):
    tasks, archiving_s = site.tasks(in_conversations=False), 0
    async with routebook.connect(site.url) as book, open_bus(NatsSettings(site.url)) as bus:
        for count in range(options.every, options.tasks + 1, options.every):
            await publish(bus, tasks, options.every)
            await drain(book, count)
            archiving_s += await asyncio.to_thread(archive, site)
            if count in (options.tasks // 10, options.tasks):
                await measure(site, book, count, archiving_s)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tasks", type=int, default=5_000_000)
    parser.add_argument("--every", type=int, default=100_000, help="it must divide a tenth of that")
    with ExitStack() as stack:
        uvloop.run(main(Site(stack), parser.parse_args()))
