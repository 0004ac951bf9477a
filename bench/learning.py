"""Asking when unsure and learning from the answers, and what learning costs.

    uv run python -m bench.learning loop SET [--tasks 5000] [--rows dev]
    uv run python -m bench.learning cost SET [--examples 7000]

SET is a folder with `agents.json` (a list of agent cards), and `history.jsonl` and `dev.jsonl` (the
rows of `routebook eval`).

`loop` routes the history as live tasks, and then scores the other rows. No real LLM is asked. A
stand-in picks the right agent 95% of the time if that is among those shown, and otherwise another
at random, so the figures measure the mechanism and not any model.

`cost` imports the history into a running `routebook up`, sends tasks meanwhile, and restarts it.
For more examples than the history has, it joins pairs of rows with the same agent.
"""

import argparse
import json
import random
import resource
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
from msgspec.structs import replace

import routebook
from bench.system import ROUTEBOOK, cpu_s, instant_agent, running, write_config
from routebook.client.configs import read_config
from routebook.client.evaluation import evaluate, route_cases
from routebook.client.labelled import LabelledReader
from routebook.client.local_registry import registry_of
from routebook.client.local_routing import LocalRouting
from routebook.schemas.choices import Verdict
from routebook.schemas.rules import Route, Tiebreaker

RIGHT_SHARE = 0.95
TASKS_PER_FIT = 250


def stand_in_llm(chance):
    def answer(question, case):
        right = next((name for name in question.among if name in case.agents), None)
        wrong = [name for name in question.among if name != right]
        can_be_right = right or not case.agents
        if not wrong or (can_be_right and chance.random() < RIGHT_SHARE):
            return Verdict(question.among, right)
        return Verdict(question.among, chance.choice(wrong))

    return answer


def loop(cards, options, folder):
    config = read_config(write_config(folder, cards, "http://in-process.invalid", "default"))
    config = replace(config, routes=(Route("default", tiebreaker=Tiebreaker()),))
    routing = LocalRouting(registry_of(config, print), print)
    reader, stand_in = LabelledReader(routing.registry.agents), stand_in_llm(random.Random(0))
    history = reader.cases(options.set / "history.jsonl")[: options.tasks]
    print("| Tasks | Right % | Asked about % |\n|---|--:|--:|")

    def show(label, rows):
        right, asked = (sum(getattr(row, key) for row in rows) for key in ("right", "asked"))
        print(f"| {label} | {100 * right / len(rows):.1f} | {100 * asked / len(rows):.1f} |")

    recent = []
    for number, row in enumerate(route_cases(routing, "default", history, stand_in), 1):
        recent.append(row)
        if number % TASKS_PER_FIT == 0:
            routing.matcher.refit()
        if number % 1000 == 0:
            show(f"{number - 999:,} to {number:,}", recent[-1000:])
    scored = reader.cases(options.set / f"{options.rows}.jsonl")
    _, rows = evaluate(routing, "default", scored, stand_in=stand_in)
    show(f"{len(rows):,} other rows, with no further fit", rows)


def grown(rows, count):
    chance, by_agent, made = random.Random(0), defaultdict(list), dict(rows[:count])
    for text, agent in rows:
        by_agent[agent].append(text)
    while len(made) < count:
        text, agent = chance.choice(rows)
        made[f"{text} {chance.choice(by_agent[agent])}"] = agent
    return list(made.items())


@contextmanager
def started(config):
    words = [*ROUTEBOOK, "up", "-c", config, "--port", "0"]
    with running(words, cwd=config.parent, stderr=subprocess.DEVNULL) as up:
        url = next(line for line in up.stdout if line.startswith("ready")).split()[-1]
        with routebook.connect(url) as book:
            yield book, psutil.Process(up.pid)


def while_learning(book, services, texts, learn):
    """Send a task every quarter of a second until `learn` returns, and say what it all took."""
    began, cpu_before, waits = time.monotonic(), cpu_s(services), []
    with ThreadPoolExecutor() as pool:
        learning = pool.submit(learn)
        while not (learning.done() and waits):
            sent = time.monotonic()
            book.ask(texts[len(waits) % len(texts)])
            waits.append(time.monotonic() - sent)
            time.sleep(0.25)
        learning.result()
    seconds, cpu = time.monotonic() - began, cpu_s(services) - cpu_before
    return f"{seconds:.1f} | {cpu:.1f} | {max(waits):.2f}"


def cost(cards, options, folder):
    reader = LabelledReader({card["name"] for card in cards})
    rows = grown(reader.examples(options.set / "history.jsonl"), options.examples)
    texts = reader.texts(options.set / f"{options.rows}.jsonl")
    print("| Step | Seconds | CPU seconds | Slowest task, s |\n|---|--:|--:|--:|", flush=True)
    with instant_agent() as (agent_url, _):
        config = write_config(folder, cards, agent_url, "default")
        with started(config) as (book, services):
            figures = while_learning(book, services, texts, lambda: book.learn(rows))
            print(f"| Learning {len(rows):,} rows | {figures} |", flush=True)
        with started(config) as (book, services):
            figures = while_learning(book, services, texts, lambda: list(book.unread_examples()))
            print(f"| From `ready` after a restart until they are learned | {figures} |")
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024  # KiB on Linux
    print(f"\nThe largest process peaked at {peak_mib:,} MiB.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=["loop", "cost"])
    parser.add_argument("set", type=Path)
    parser.add_argument("--rows", default="dev", help="the name of the set's file of other rows")
    parser.add_argument("--tasks", type=int, default=5000)
    parser.add_argument("--examples", type=int, default=7000)
    options = parser.parse_args()
    cards = json.loads((options.set / "agents.json").read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        {"loop": loop, "cost": cost}[options.measure](cards, options, Path(folder))


if __name__ == "__main__":
    main()
