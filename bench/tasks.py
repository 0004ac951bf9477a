"""Tasks from publish to stored Result, beside DBOS doing the same job."""

import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import psutil

from bench import peers
from bench.peers.postgres import postgres
from bench.system import cpu_s, driver, instant_agent, routebook_up
from bench.tables import figure, table, with_range
from routebook.services.local_server import version_of

IN_FLIGHT = (4, 16, 64, 256)
PEER_WEIGHTS = {"fp32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
PARTS = ("Storage", "Services", "Client", "Agent")


@dataclass
class Contestant:
    name: str
    has_model: bool
    ask: Callable[..., dict]
    processes: dict[str, psutil.Process]  # by part
    in_flight: int = 0
    busy: list[dict] = field(default_factory=list)
    lone: list[dict] = field(default_factory=list)

    @property
    def is_peer(self):
        return self.name.startswith("DBOS")

    def run(self, seconds, in_flight):
        before = self._cpu_s()
        figures = self.ask(seconds=seconds, in_flight=in_flight)
        spent = {part: after - before[part] for part, after in self._cpu_s().items()}
        return figures | {part: 1e6 * spent[part] / figures["tasks"] for part in spent}

    def _cpu_s(self):
        # The NATS server is a child of `routebook up`, and must not count twice.
        return {
            part: cpu_s(process, with_children=self.is_peer)
            for part, process in self.processes.items()
        }


def start_all(stack, cards, texts, servers):
    workload = Path(stack.enter_context(tempfile.TemporaryDirectory()), "workload.json")
    workload.write_text(json.dumps({"cards": cards, "texts": texts}))
    agent_url, agent = stack.enter_context(instant_agent())

    def routebook(server, model):
        up = stack.enter_context(routebook_up(cards, agent_url, model, server=server))
        words = [sys.executable, "-m", "bench.client", workload, up.url]
        ask, client = stack.enter_context(driver(words))
        processes = dict(zip(PARTS, (up.server, up.services, client, agent), strict=True))
        name = f"Routebook on nats-server {'.'.join(map(str, version_of(server)))}"
        return Contestant(name, model != "none", ask, processes)

    def dbos(name, *weights):
        url, database = stack.enter_context(postgres())
        words = peers.command("dbos_workflow", workload, f"{url}/bench", agent_url, *weights)
        ask, process = stack.enter_context(driver(words))
        processes = {"Storage": database, "Services": process, "Agent": agent}
        return Contestant(name, bool(weights), ask, processes)

    return [
        dbos("DBOS"),
        *(routebook(server, "none") for server in servers),
        *(dbos(f"DBOS with semantic-router, {k}", file) for k, file in PEER_WEIGHTS.items()),
        *(routebook(server, "default") for server in servers),
    ]


@contextmanager
def warmed_up(cards, texts, servers, seconds):
    with ExitStack() as stack:
        contestants = start_all(stack, cards, texts, servers)
        for one in contestants:  # so that none is timed while another is still starting
            one.run(seconds, IN_FLIGHT[1])
        yield contestants


def race(cards, texts, servers, rounds, seconds):
    """All start afresh in each round: DBOS loses a third of its rate as a run goes on."""
    with warmed_up(cards, texts, servers, seconds / 6) as scores:
        for one in scores:
            one.in_flight = max(IN_FLIGHT, key=lambda n: one.run(seconds / 4, n)["per_s"])
    for _ in range(rounds):
        with warmed_up(cards, texts, servers, seconds / 6) as contestants:
            for one, score in zip(contestants, scores, strict=True):
                score.lone.append(one.run(seconds / 4, 1))
                score.busy.append(one.run(seconds, score.in_flight))
    return scores


def middle(runs, key):
    return median(run[key] for run in runs)


def details(contestants):
    def row(one):
        matcher = "model" if one.has_model else "none" if one.is_peer else "words"
        return [
            one.name,
            matcher,
            with_range([run["per_s"] for run in one.busy]),
            one.in_flight,
            " / ".join(figure(middle(one.busy, p)) if p in one.processes else "-" for p in PARTS),
            with_range([run["median_ms"] for run in one.lone]),
            middle(one.lone, "p99_ms"),
        ]

    cpu = f"CPU µs a task: {' / '.join(PARTS).lower()}"
    headings = ["", "Matcher", "Tasks a second", "In flight", cpu, "Lone task, ms", "Its p99"]
    return table(headings, map(row, contestants))
