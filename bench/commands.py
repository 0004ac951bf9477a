"""Whole commands, start-up included, each beside the least that its job could cost."""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from bench.audit import DECODE_ONLY
from bench.system import ROUTEBOOK, instant_agent, routebook_up
from routebook.services.local_server import local_server


def seconds(*words, cwd=None):
    began = time.perf_counter()
    done = subprocess.run(
        words, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    if done.returncode:
        sys.exit(f"{words} failed: {done.stderr}")
    return time.perf_counter() - began


def in_turn(commands, rounds):
    """Each command's median time. A first round, which fills the caches, does not count."""
    runs = defaultdict(list)
    for _ in range(rounds + 1):
        for name, words in commands.items():
            runs[name].append(seconds(*words))
    return {name: median(times[1:]) for name, times in runs.items()}


def start_ups(cards, text, rounds):
    with instant_agent() as (agent_url, _), routebook_up(cards, agent_url, "default") as up:
        commands = {
            "python": [sys.executable, "-c", "pass"],
            "help": [*ROUTEBOOK, "--help"],
            "send": [*ROUTEBOOK, "send", text, "--nats", up.url],
        }
        return in_turn(commands, rounds)


def replays(decisions, rounds):
    """Decisions a second."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "audit.jsonl")
        with local_server(Path(folder), sync=False) as server:
            keys = Path(folder, "keys")
            seconds(sys.executable, "-m", "bench.audit_log", server.url, keys, str(decisions))
            seconds(*ROUTEBOOK, "export", file, "--nats", server.url)
        commands = {
            "decode": [sys.executable, "-c", DECODE_ONLY, file],
            "replay": [*ROUTEBOOK, "replay", "--from", file],
        }
        return {name: decisions / taken for name, taken in in_turn(commands, rounds).items()}
