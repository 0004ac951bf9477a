"""Starts what a run measures, each in a process of its own, and reads their CPU time."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import tomli_w

ROUTEBOOK = [str(Path(sys.executable).with_name("routebook"))]


@contextmanager
def running(words, **options):
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def driver(words):
    """Gives a function that puts a question to the driver, and the driver's process."""
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(**question):
            process.stdin.write(json.dumps(question).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline() or sys.exit(f"failed: {words}"))

        yield ask, psutil.Process(process.pid)


@contextmanager
def instant_agent():
    """Gives its URL and its process."""
    with running([sys.executable, "-m", "bench.agent"]) as process:
        yield process.stdout.readline().strip(), psutil.Process(process.pid)


def cpu_s(process, with_children=False):
    total = sum(process.cpu_times()[:2])
    for child in process.children(recursive=True) if with_children else ():
        with suppress(psutil.NoSuchProcess):
            total += cpu_s(child)
    return total


def write_config(folder, cards, agent_url, model, **agent_settings):
    """Default settings, but for a fallback: each text is then delivered, as it is by the peer."""
    agents = {}
    for number, card in enumerate(cards):
        (folder / f"{number}.json").write_text(json.dumps(card | {"url": agent_url}))
        agents[card["name"]] = {"url": agent_url, "card": f"{number}.json", **agent_settings}
    routes = {"default": {"fallback": cards[0]["name"]}}
    file = folder / "routebook.toml"
    file.write_text(
        tomli_w.dumps({"agents": agents, "routes": routes, "matcher": {"model": model}})
    )
    return file


@dataclass
class Up:
    url: str
    http_url: str | None
    config: Path
    services: psutil.Process
    server: psutil.Process


def busy_s(up):
    """The CPU time of the services and the server so far."""
    return cpu_s(up.services) + cpu_s(up.server)


@contextmanager
def routebook_up(cards, agent_url, model, *options, server=None, **agent_settings):
    """`routebook up` on a new data folder. `server` is the nats-server that it is to find."""
    path = os.pathsep.join([*([str(Path(server).parent)] if server else []), os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as name:
        config = write_config(Path(name), cards, agent_url, model, **agent_settings)
        words = [*ROUTEBOOK, "up", "-c", config, "--port", "0", *options]
        log = Path(name, "up.log")
        with (
            log.open("w") as errors,
            running(words, cwd=name, stderr=errors, env=os.environ | {"PATH": path}) as process,
        ):
            said = []
            for line in process.stdout:
                said += line.split()
                if line.startswith("ready"):
                    break
            # Neither an unsynced server nor a matcher that has lost its model may be measured.
            if "synced" not in said or "ready:" not in said or "words alone" in log.read_text():
                sys.exit(f"routebook up said: {' '.join(said)}\n{log.read_text()}")
            services = psutil.Process(process.pid)
            http_url = next((word for word in said if word.startswith("http://")), None)
            yield Up(said[-1], http_url, config, services, services.children()[0])
