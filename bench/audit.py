"""Replay, explain, verify and a coordinator's restart on a long log.

    uv run python -m bench.audit [--decisions 100000] [--keep DIR]

The log is written by the coordinator's own state machine, into a real NATS server. Each measure is
a whole command in a process of its own, start-up included.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from bench.system import ROUTEBOOK
from routebook.services.local_server import local_server

DECODE_ONLY = """
import sys
from routebook.store.batches import decode_batch
with open(sys.argv[1], "rb") as file:
    for line in file:
        if line.startswith(b'{"position"'):
            decode_batch(0, line)
"""


def task_id(number):
    return uuid.UUID(int=random.Random(number).getrandbits(128)).hex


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
    with (keys.parent / "coordinator.log").open("w") as log:
        process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log, cwd=keys.parent)
    if not any(line.startswith(b"ready") for line in process.stdout):
        sys.exit(Path(log.name).read_text())
    return process


def write_log_once(url, keys, decisions):
    """In a child, since the processes measured would inherit this one's peak memory."""
    if not keys.exists():
        writing = [sys.executable, "-m", "bench.audit_log", url, keys, str(decisions)]
        subprocess.run(writing, check=True)


def run(folder, decisions):
    keys, file, receipt = folder / "keys", folder / "audit.jsonl", folder / "receipt.jsonl"
    with local_server(folder, sync=False) as server:
        write_log_once(server.url, keys, decisions)
        live, saved = ["--nats", server.url], ["--from", file]
        print(f"| {decisions:,} decisions | CPU s | Wall s | Decisions a CPU second | Peak MB |")
        print("|---|---|---|---|---|")
        shutil.rmtree(folder / "routebook-data" / "index", ignore_errors=True)
        for label in ("A start that builds the task index", "A coordinator's restart"):
            began = time.perf_counter()
            coordinator = start_coordinator(server.url, keys)
            ready_s = time.perf_counter() - began
            coordinator.send_signal(signal.SIGTERM)
            report(label, coordinator, lambda ready_s=ready_s: ready_s)
        with start_coordinator(server.url, keys) as coordinator:
            try:
                # The last task before a snapshot is the furthest from the one before it.
                worst = task_id(decisions // 2 - 1)
                measure("`explain ID`", [*ROUTEBOOK, "explain", worst, *live])
                measure("`receipt ID`", [*ROUTEBOOK, "receipt", worst, receipt, *live])
                measure("`verify --from` a receipt", [*ROUTEBOOK, "verify", "--from", receipt])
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
    print(f"The receipt has {receipt.stat().st_size:,} bytes.")


def main(run, doc):
    parser = argparse.ArgumentParser(description=doc.partition("\n")[0])
    parser.add_argument("--decisions", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="keep the log in this folder, for another run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run((options.keep or Path(scratch)).absolute(), options.decisions)


if __name__ == "__main__":
    main(run, __doc__)
