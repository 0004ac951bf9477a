"""Strikes every part with faults under load, and checks the guarantees from the outside.

uv run python -m bench.faults [--nodes 1 3] [--faults 100] [--tasks 100000]

Ctrl-C ends the load early; the check and the report follow. A second Ctrl-C stops at once.
"""

import argparse
import asyncio
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop

from bench.faults.load import Load
from bench.faults.report import report
from bench.faults.site import Site
from bench.faults.storm import Plan, Storm
from bench.faults.strikes import FAULTS, plan
from routebook.broker.connection import open_bus
from routebook.client.asynchronous import open_client

_FAULTS_PER_LESSON = 10


def progress(line):
    print(time.strftime("%X"), line, file=sys.stderr, flush=True)


def plan_for(options, seed):
    faults = plan(options.faults, options.kinds, seed)
    lessons = max(5, options.faults // _FAULTS_PER_LESSON)
    sizes = options.tasks, options.rate, options.at_once, options.archives
    return Plan(faults, *sizes, lessons=lessons, seed=seed)


async def run(site, options):
    for child in (*site.children, site.archiving):
        child.process_group = 0
    if "partition" in options.kinds:
        await site.add_proxies()
    if "step" in options.kinds:
        site.add_fake_clocks(options.libfaketime)
    await site.start()
    loop, seed = asyncio.get_running_loop(), options.seed + len(site.servers)
    async with open_client(site.settings) as book, open_bus(site.settings) as bus:
        storm = Storm(site, Load(book, options.seed, bus), plan_for(options, seed), progress)

        def interrupt(*_):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            options.nodes.clear()
            storm.end_early()

        signal.signal(signal.SIGINT, interrupt)
        if options.minutes:
            loop.call_later(60 * options.minutes, storm.end_early)
        return storm, await storm.run()


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--nodes", type=int, nargs="+", choices=(1, 3), default=[1, 3])
    add("--faults", type=int, default=100, help="for each topology")
    add("--tasks", type=int, default=100_000, help="for each topology, with split tasks' children")
    add("--rate", type=float, default=330, help="tasks a second")
    add("--at-once", type=int, default=3, help="the most faults at one time")
    add("--concurrency", type=int, default=16, help="of each agent")
    add("--archives", type=int, default=4, help="how often to archive")
    add("--minutes", type=float, help="end each topology's load by then; the check follows")
    add("--seed", type=int, default=0, help="of the schedule and the tasks")
    add("--server", help="the nats-server to run; default: the one on PATH")
    add("--keep", type=Path, help="a folder for the logs, the streams and the archive")
    add("--kinds", nargs="+", choices=FAULTS, default=list(FAULTS))
    installed = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    add("--libfaketime", type=Path, default=installed, help="libfaketimeMT.so.1")
    options = parser.parse_args()
    if "step" in options.kinds and not (options.libfaketime and options.libfaketime.is_file()):
        parser.error("the fault `step` needs libfaketime: install it, or leave that out of --kinds")
    return options


def main():
    options, broken = parse_options(), False
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children die too
    with tempfile.TemporaryDirectory() as scratch:
        while options.nodes:
            nodes, began_s = options.nodes.pop(0), time.process_time()
            (folder := (options.keep or Path(scratch)).absolute() / str(nodes)).mkdir(parents=True)
            with Site(
                folder, nodes, program=options.server, concurrency=options.concurrency
            ) as site:
                storm, found = uvloop.run(run(site, options))
            cpu_s = Counter({"load and check": time.process_time() - began_s})
            for child in (*site.children, site.archiving):
                cpu_s[child.kind] += child.cpu_s
            print(f"\n{nodes} NATS node(s)")
            report(storm, found, cpu_s)
            broken |= bool(found.broken)
    sys.exit(broken)


main()
