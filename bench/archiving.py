"""Memory and the time of a restart, with regular archiving, at two sizes a factor of ten apart.

    uv run python -m bench.archiving [--tasks 5000000] [--every 100000]

The site and the tasks are those of `bench.memory`. A round sends `--every` tasks, waits for their
Results, and runs `routebook archive --before now --with-content`. Resident memory is sampled
throughout. Each size is described by the samples of its last three rounds, and by five restarts of
the coordinator after `kill -9`.

Archiving waits for the disk once for each message that it overwrites. To spare that time, give
`--data` a folder in memory, such as /dev/shm. The server's resident memory does not include it.
"""

import argparse
import asyncio
import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import uvloop

import routebook
from bench.memory import WINDOW, Site, publish, wait_for
from bench.system import ROUTEBOOK, cpu_s
from bench.tables import table
from routebook.broker.connection import NatsSettings, open_bus

ROUNDS_COMPARED = 3
RESTARTS = 5
OPEN_TASKS = 5_000  # a larger backlog would take more memory than what is being measured
SAMPLE_S = 0.5
TRIES = 20
# The tasks of a stalled dispatcher are sent again, and larger batches cost less CPU time.
AGENT_SETTINGS = {"idempotent": True, "concurrency": 100}
WATCHED = ("coordinator", "server")
MEMORY_HEADINGS = [f"{part}, {kind} MB" for part in WATCHED for kind in ("median", "most")]


async def again(step, *arguments):
    """Repeat a step that failed because a busy machine stalled it."""
    for _ in range(TRIES - 1):
        try:
            return await step(*arguments)
        except (routebook.Unreachable, ChildProcessError) as error:
            print(f"trying again: {error}", file=sys.stderr, flush=True)
            await asyncio.sleep(5)
    return await step(*arguments)


async def send(bus, tasks, count, before):
    """Send `count` tasks. `before` is the sequence at which the result stream then stood."""
    for sent in range(0, count, WINDOW):
        while (
            sent - (await again(bus.last_sequence, bus.names.result_stream) - before) > OPEN_TASKS
        ):
            await asyncio.sleep(SAMPLE_S)
        some = list(itertools.islice(tasks, min(WINDOW, count - sent)))
        await again(lambda some: publish(bus, iter(some), len(some)), some)


async def archive(site):
    """Return the CPU time that the command took."""
    words = [*ROUTEBOOK, "archive", site.folder / "archive", "--before", "now", "--with-content"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = await asyncio.to_thread(
        subprocess.run, [*words, "--nats", site.url], cwd=site.folder, capture_output=True
    )
    if done.returncode:
        raise ChildProcessError(done.stderr.decode())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


async def sample(site, samples):
    while True:
        for part in WATCHED:
            samples[part].append(site.parts[part].memory_info().rss / 1e6)
        await asyncio.sleep(SAMPLE_S)


def memory_mb(rounds):
    """Return the median and the most of each part's samples."""
    joined = ([mb for samples in rounds for mb in samples[part]] for part in WATCHED)
    return [figure(sizes) for sizes in joined for figure in (statistics.median, max)]


async def restart(site):
    """Return the time by the clock, the CPU time and the memory of a new coordinator."""
    began = time.monotonic()
    await site.kill_and_restart_coordinator()
    new = site.parts["coordinator"]
    return time.monotonic() - began, cpu_s(new), new.memory_info().rss / 1e6


async def run_round(site, book, bus, tasks, count, total):
    """Print the round's line, and return its samples of memory."""

    def cpu_of_parts():
        return [cpu_s(site.parts[part]) for part in WATCHED]

    samples = defaultdict(list)
    sampling = asyncio.create_task(sample(site, samples))
    await send(bus, tasks, count, await again(bus.last_sequence, bus.names.result_stream))
    await wait_for(book, lambda status: sum(status.finished.values()) >= total)
    before = cpu_of_parts()
    archiving_s = [await again(archive, site)]
    archiving_s += [now - then for now, then in zip(cpu_of_parts(), before, strict=True)]
    sampling.cancel()
    sizes_mb = [
        (await wait_for(book, lambda _: True)).stored_bytes / 1e6,
        sum(path.stat().st_size for path in (site.folder / "archive").iterdir()) / 1e6,
    ]
    clock = f"{time.monotonic() - site.began:.0f}"
    row = [f"{total:,}", clock, *memory_mb([samples]), *archiving_s, *sizes_mb]
    print(table([], [row]).splitlines()[-1], flush=True)
    return samples


def print_sizes(sizes):
    restarts = ["A restart, s", "A restart, CPU s", "A new coordinator, MB"]
    rows = [[f"{total:,}", *figures] for total, figures in sizes.items()]
    if len(sizes) == 2:
        rows.append(["Ratio", *(b / a for a, b in zip(*sizes.values(), strict=True))])
    print(f"\n{table(['Archived tasks', *MEMORY_HEADINGS, *restarts], rows)}\n", flush=True)


async def main(site, options):
    tasks, rounds, sizes = site.tasks(in_conversations=False), [], {}
    costs = [f"Archiving, {part}'s CPU s" for part in ("command", *WATCHED)]
    headings = ["Tasks", "Clock, s", *MEMORY_HEADINGS, *costs, "NATS, MB", "Archive, MB"]
    print(table(headings, []), flush=True)
    async with routebook.connect(site.url) as book, open_bus(NatsSettings(site.url)) as bus:
        for total in range(options.every, options.tasks + 1, options.every):
            rounds.append(await run_round(site, book, bus, tasks, options.every, total))
            if total in (options.tasks // 10, options.tasks):
                restarts = [await again(restart, site) for _ in range(RESTARTS)]
                medians = map(statistics.median, zip(*restarts, strict=True))
                sizes[total] = [*memory_mb(rounds[-ROUNDS_COMPARED:]), *medians]
                print_sizes(sizes)
        print(f"How the tasks ended: {(await wait_for(book, lambda _: True)).finished}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tasks", type=int, default=5_000_000)
    parser.add_argument("--every", type=int, default=100_000, help="it must divide a tenth of that")
    parser.add_argument("--data", help="the folder under which the server keeps its files")
    options = parser.parse_args()
    with ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.data)))
        uvloop.run(main(Site(stack, data, **AGENT_SETTINGS), options))
