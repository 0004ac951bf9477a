"""Memory under a backlog, and under a steady load.

    uv run python -m bench.memory backlog [--tasks 1000000]
    uv run python -m bench.memory soak [--rate 200] [--minutes 20]

Ten agents that answer at once, matched on words alone. Each part runs in a process of its own.
The server does not sync each write: that changes no size, and filling it would take much longer.
"""

import argparse
import asyncio
import itertools
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil
import uvloop

import routebook
from bench.system import ROUTEBOOK, cpu_s, instant_agent, running, write_config
from bench.tables import table
from bench.workload import help_desk
from routebook.broker.connection import NatsSettings, open_bus
from routebook.services.local_server import local_server

WINDOW = 500


class Site:
    def __init__(self, stack, data=None, **agent_settings):
        """`data` is a folder for the server's files, in place of the temporary one."""
        self.stack, self.folder = stack, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.cards, self.texts = help_desk()
        agent_url, _ = stack.enter_context(instant_agent())
        self.config = write_config(self.folder, self.cards, agent_url, "none", **agent_settings)
        server = stack.enter_context(local_server(data or self.folder / "data", sync=False))
        self.url, self.parts = server.url, {"server": psutil.Process(server.process.pid)}
        self.began = time.monotonic()
        self.start("coordinator", "-c", self.config)
        self.start("dispatcher")

    def start(self, part, *options):
        words = [*ROUTEBOOK, "up", "--nats", self.url, "--only", part, *options]
        process = self.stack.enter_context(running(words, cwd=self.folder))
        if not any(line.startswith("ready") for line in process.stdout):
            raise ChildProcessError(f"the {part} did not start")
        self.parts[part] = psutil.Process(process.pid)

    async def kill_and_restart_coordinator(self):
        with suppress(psutil.NoSuchProcess):
            self.parts["coordinator"].kill()
        await asyncio.to_thread(self.start, "coordinator")

    async def note(self, when, book):
        clock_s, parts = time.monotonic() - self.began, self.parts.values()
        sizes = [part.memory_info().rss / 1e6 for part in parts]
        stored_mb = (await wait_for(book, lambda _: True)).stored_bytes / 1e6
        row = [when, f"{clock_s:.0f}", *sizes, *map(cpu_s, parts), stored_mb]
        print(table([], [row]).splitlines()[-1], flush=True)

    def tasks(self, in_conversations):
        for number, text in enumerate(itertools.cycle(self.texts)):
            task = {"id": f"{number:024x}", "text": text}
            conversation = {"conversation": str(number)} if in_conversations else {}
            yield msgspec.json.encode(task | conversation)


async def publish(bus, tasks, count):
    for start in range(0, count, WINDOW):
        some = itertools.islice(tasks, min(WINDOW, count - start))
        replies = [await bus.send(bus.names.tasks(), data, timeout_s=120) for data in some]
        for reply in replies:
            bus.acknowledged(await reply)


async def wait_for(book, condition):
    while True:
        with suppress(routebook.Unreachable):  # a busy machine may keep the leader from answering
            if condition(status := await book.status()):
                return status
        await asyncio.sleep(1)


async def drain(book, count):
    status = await wait_for(book, lambda status: sum(status.finished.values()) >= count)
    assert status.finished == {"completed": count}, status.finished


async def backlog(site, book, bus, options):
    count, names = options.tasks, [card["name"] for card in site.cards]
    for name in names:
        await book.pause(name)
    await publish(bus, site.tasks(in_conversations=False), count)
    await wait_for(book, lambda status: status.decisions >= count)
    await site.note(f"{count:,} tasks wait for paused agents", book)
    await site.kill_and_restart_coordinator()
    await site.note("A new coordinator is ready", book)
    await wait_for(book, lambda status: sum(agent.queued for agent in status.agents) == count)
    await site.note("It has queued them all", book)
    for name in names:
        await book.resume(name)
    await drain(book, count)
    await site.note("All have completed", book)
    await site.kill_and_restart_coordinator()
    await site.note("A new coordinator is ready", book)


async def soak(site, book, bus, options):
    """Each task opens a conversation, as at the A2A gateway, which is the most to remember."""
    tasks, began = site.tasks(in_conversations=True), time.monotonic()
    for second in range(1, 60 * options.minutes + 1):
        await publish(bus, tasks, options.rate)
        await asyncio.sleep(began + second - time.monotonic())
        if second % 120 == 0:
            await site.note(f"{second * options.rate:,} tasks sent", book)
    await drain(book, 60 * options.minutes * options.rate)
    await site.note("All have completed", book)


async def main(site, options):
    async with routebook.connect(site.url) as book, open_bus(NatsSettings(site.url)) as bus:
        headings = [f"{name}, {unit}" for unit in ("MB", "CPU s") for name in site.parts]
        print(table(["When", "Clock, s", *headings, "Stored, MB"], []))
        await site.note("At the start", book)
        await {"backlog": backlog, "soak": soak}[options.run](site, book, bus, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", choices=["backlog", "soak"])
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--rate", type=int, default=200, help="tasks a second")
    parser.add_argument("--minutes", type=int, default=20)
    with ExitStack() as stack:
        uvloop.run(main(Site(stack), parser.parse_args()))
