"""Replay, explain, verify and a coordinator's restart on a long log.

    uv run python -m bench.audit [--decisions 100000] [--keep DIR]

The log is written by the coordinator's own state machine, into a real NATS server. Each measure is
a whole command in a process of its own, start-up included.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from routebook.log.connection import NatsSettings, open_bus
from routebook.log.keys import Keys
from routebook.log.streams import declare
from routebook.matching.matcher import Matcher
from routebook.schemas.agents import Skill
from routebook.schemas.control import Apply
from routebook.schemas.dispatch import Heartbeat
from routebook.schemas.rules import Matching
from routebook.services.coordinator.snapshots import EVERY_EVENTS
from routebook.services.local_server import local_server
from tests.audit.scribe import Scribe
from tests.audit.story import agent

ROUTEBOOK = [sys.executable, "-m", "routebook"]
TOPICS = "invoices parcels passwords routers printers payroll contracts laptops visas meetings"
VERBS = ("Check", "Fix", "Cancel", "Renew", "Explain")
TASKS_PER_BATCH = 20
EVENTS_PER_TASK = 4

DECODE_ONLY = """
import sys
from routebook.log.batches import decode_batch
with open(sys.argv[1], "rb") as file:
    for line in file:
        if line.startswith(b'{"position"'):
            decode_batch(0, line)
"""


def task_id(number):
    return uuid.UUID(int=random.Random(number).getrandbits(128)).hex


def twenty_agents():
    """Two for each topic, at different prices, so that each decision scores two."""
    for topic in TOPICS.split():
        skill = Skill(topic, examples=tuple(f"{verb} my {topic}" for verb in VERBS))
        yield agent(f"{topic}-basic", f"Basic help with {topic}", skill, cost_class="low")
        yield agent(f"{topic}-quick", f"Quick help with {topic}", skill, latency_class="low")


async def write_log(url, keys, decisions):
    agents = tuple(twenty_agents())
    texts = [f"Please {verb} the {topic} today" for topic in TOPICS.split() for verb in VERBS]
    fits = Matcher(agents, None).match_many(texts, [None] * len(texts))
    matches, chance = dict(zip(texts, fits, strict=True)), random.Random(0)
    scribe = Scribe(Keys(keys, "routebook"), "routebook", lambda text, _: matches[text])
    scribe.step(Apply(agents, matcher=Matching("none")))
    scribe.join("dispatcher")
    async with open_bus(NatsSettings(url)) as bus:
        await declare(bus, 1)
        for first in range(0, decisions, TASKS_PER_BATCH):
            if first and first % (EVERY_EVENTS // EVENTS_PER_TASK) == 0:
                scribe.snapshot()
            if first % 1000 == 0:
                scribe.sign()
                scribe.forget()
                await scribe.publish(bus)
            scribe.now += 10
            scribe.step(Heartbeat("dispatcher", 1000))
            ids = [task_id(number) for number in range(first, first + TASKS_PER_BATCH)]
            for each in ids:
                scribe.send(each, chance.choice(texts))
            for each in ids:
                scribe.finish(each, "failed" if chance.random() < 0.03 else "completed")
            scribe.commit()
        await scribe.publish(bus)
        await end_with_a_duplicate(scribe, bus)


async def end_with_a_duplicate(scribe, bus):
    """A coordinator knows its task stream by the time of the last message that the log has read."""
    data = json.dumps({"id": task_id(0), "text": "Once more"}).encode()
    stored = await bus.get(bus.names.task_stream, await bus.publish(bus.names.tasks(), data))
    scribe.now = stored.time_ms
    scribe.send_bytes(task_id(0), data)
    scribe.outbox.clear()
    scribe.sign()
    await scribe.publish(bus)


def report(label, process, seconds, decisions=None):
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    cpu_s = usage.ru_utime + usage.ru_stime
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    rate = f"{decisions / cpu_s:,.0f}" if decisions else ""
    print(f"| {label} | {cpu_s:.2f} | {seconds():.2f} | {rate} | {peak_mb:.0f} |", flush=True)


def measure(label, words, decisions=None):
    began = time.perf_counter()
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL)
    report(label, process, lambda: time.perf_counter() - began, decisions)


def start_coordinator(url, keys):
    words = [*ROUTEBOOK, "up", "--only", "coordinator", "--nats", url, "--keys", keys]
    process = subprocess.Popen(
        words, stdout=subprocess.PIPE, cwd=keys.parent
    )
    if not any(line.startswith(b"ready") for line in process.stdout):
        sys.exit("the coordinator did not start")
    return process


def run(folder, decisions):
    keys, file, is_new = folder / "keys", folder / "audit.jsonl", not (folder / "keys").exists()
    with local_server(folder, sync=False) as server:
        if is_new:  # in a child, since the processes measured would inherit this one's peak memory
            writing = [sys.executable, "-m", "bench.audit", "--write", server.url, "--keep", folder]
            subprocess.run([*writing, "--decisions", str(decisions)], check=True)
        live, saved = ["--nats", server.url], ["--from", file]
        print(f"| {decisions:,} decisions | CPU s | Wall s | Decisions a CPU second | Peak MB |")
        print("|---|---|---|---|---|")
        began = time.perf_counter()
        coordinator = start_coordinator(server.url, keys)
        ready_s = time.perf_counter() - began
        coordinator.send_signal(signal.SIGTERM)
        report("A coordinator's restart", coordinator, lambda: ready_s)
        with start_coordinator(server.url, keys) as coordinator:
            try:
                # The last task before a snapshot is the furthest from the one before it.
                worst = task_id(decisions // 2 - 1)
                measure("`explain ID`", [*ROUTEBOOK, "explain", worst, *live])
                measure("`export`", [*ROUTEBOOK, "export", file, *live], decisions)
                measure(
                    "Only decoding the file", [sys.executable, "-c", DECODE_ONLY, file], decisions
                )
                for label, words in {
                    "`replay --from`": ["replay", *saved],
                    "`replay --skip-content`": ["replay", "--skip-content", *live],
                    "`replay`": ["replay", *live],
                    "`verify --from`": ["verify", *saved],
                    "`verify`": ["verify", *live],
                }.items():
                    measure(label, [*ROUTEBOOK, *words], decisions)
            finally:
                coordinator.terminate()
    print(f"\nThe audit file has {file.stat().st_size / decisions:,.0f} bytes for each decision.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--decisions", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="keep the log in this folder, for another run")
    parser.add_argument("--write", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        asyncio.run(write_log(options.write, options.keep / "keys", options.decisions))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            run((options.keep or Path(scratch)).absolute(), options.decisions)
