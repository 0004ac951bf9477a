"""Strikes every part with faults under load, and checks the guarantees from the outside.

uv run python -m bench.faults [--nodes 1 3] [--faults 100] [--tasks 50000]
"""

import argparse
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from bench.faults.load import Load
from bench.faults.site import Site
from bench.faults.storm import FAULTS, Storm
from routebook.broker.connection import open_bus
from routebook.client.asynchronous import open_client


def progress(line):
    print(time.strftime("%X"), line, file=sys.stderr, flush=True)


def report(nodes, storm, found):
    print(f"\n{nodes} NATS node(s): {storm.faults.total()} faults, {found.endings.total():,} tasks")
    for heading, counts in (
        ("faults", storm.faults),
        ("endings", found.endings),
        ("unknown", found.unknown),
    ):
        print(f"  {heading}: " + "; ".join(f"{n:,} {name}" for name, n in sorted(counts.items())))
    print(f"  Decisions: {found.decisions:,}")
    for heading, timed in (("takeover", storm.takeovers_s), ("next Result", storm.stalls_s)):
        for name, times_s in sorted(timed.items()):
            spread = f"median {statistics.median(times_s):.1f} s, most {max(times_s):.1f} s"
            print(f"  {heading} after {name}: {spread} ({len(times_s)} times)")
    for invariant, examples in found.broken.items():
        print(f"  BROKEN: {invariant}: {len(examples):,} times, as in {examples[:5]}")
    print(f"  invariants broken: {len(found.broken)}", flush=True)


async def run(site, storm, options):
    if "partition" in options.kinds:
        await site.add_proxies()
    if "step" in options.kinds:
        site.add_fake_clocks(options.libfaketime)
    await site.start()
    rounds = storm.plan(options.faults, options.kinds)
    async with open_client(site.settings) as book, open_bus(site.settings) as bus:
        return await storm.run(Load(book, options.seed, bus), rounds, options.tasks)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, nargs="+", choices=(1, 3), default=(1, 3))
    parser.add_argument("--faults", type=int, default=100, help="for each topology")
    parser.add_argument("--tasks", type=int, default=50_000, help="for each topology")
    parser.add_argument("--seed", type=int, default=0, help="of the schedule and the tasks")
    parser.add_argument("--server", help="the nats-server to run; default: the one on PATH")
    parser.add_argument("--keep", type=Path, help="a folder for the logs and the streams")
    parser.add_argument("--kinds", nargs="+", choices=FAULTS, default=list(FAULTS))
    installed = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    parser.add_argument("--libfaketime", type=Path, default=installed, help="libfaketimeMT.so.1")
    options = parser.parse_args()
    if "step" in options.kinds and not (options.libfaketime and options.libfaketime.is_file()):
        parser.error("the fault `step` needs libfaketime: install it, or leave that out of --kinds")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children die too
    broken = False
    with tempfile.TemporaryDirectory() as scratch:
        for nodes in options.nodes:
            (folder := (options.keep or Path(scratch)).absolute() / str(nodes)).mkdir(parents=True)
            with Site(folder, nodes, program=options.server) as site:
                storm = Storm(site, options.seed + nodes, say=progress)
                found = uvloop.run(run(site, storm, options))
            report(nodes, storm, found)
            broken |= bool(found.broken)
    sys.exit(broken)


main()
