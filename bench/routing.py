"""Routing accuracy and CPU time on labelled sets, beside semantic-router in the same run.

    uv run python -m bench.routing SETS [--rows dev] [--no-peer] [--variants]

SETS has a folder for each set, with `agents.json` (a list of agent cards) and `dev.jsonl` (the
rows of `routebook eval`). The peer installs into an environment of its own, which needs `uv`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli_w

from bench import peers

GRADES = ["low", "medium", "high"]
VARIANTS = ["words only", "random classes", "half without examples", "no examples"]


def write_config(cards, folder, variant):
    chance = random.Random(0)
    agents = {}
    for number, card in enumerate(cards):
        if variant == "no examples" or (variant == "half without examples" and number % 2):
            card = card | {"skills": [skill | {"examples": []} for skill in card["skills"]]}
        (folder / f"{number}.json").write_text(json.dumps(card))
        agent = agents[card["name"]] = {"url": "http://127.0.0.1:1", "card": f"{number}.json"}
        if variant == "random classes":
            agent |= {"cost_class": chance.choice(GRADES), "latency_class": chance.choice(GRADES)}
    model = "none" if variant == "words only" else "default"
    path = folder / "routebook.toml"
    path.write_text(tomli_w.dumps({"agents": agents, "matcher": {"model": model}}), "utf-8")
    return path


def run(*command):
    done = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def measure_routebook(cards, rows, variant):
    with tempfile.TemporaryDirectory() as folder:
        config = write_config(json.loads(cards.read_bytes()), Path(folder), variant)
        return run(sys.executable, "-m", "routebook", "eval", rows, "-c", config, "--json")


def print_row(name, router, figures):
    shares = (figures.get(key) for key in ("accuracy", "out_of_scope_recall", "tie_rate"))
    cells = ["" if share is None else f"{100 * share:.1f}" for share in shares]
    cpu = f"{figures['us_per_task']:,.0f}" if "us_per_task" in figures else ""
    print("|", " | ".join([name, router, *cells, cpu]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sets", type=Path)
    parser.add_argument("--rows", default="dev", help="the name of each set's file of rows")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--variants", action="store_true", help=f"also: {', '.join(VARIANTS)}")
    options = parser.parse_args()
    sets = sorted(options.sets.glob("*/agents.json"))
    if not sets:
        parser.error(f"no folder in {options.sets} has an agents.json")

    print("| Set | Router | Accuracy % | Out of scope refused % | Near ties % | CPU µs a task |")
    print("|---|---|--:|--:|--:|--:|")
    for cards in sets:
        name, rows = cards.parent.name, cards.with_name(f"{options.rows}.jsonl")
        for variant in ["default", *(VARIANTS if options.variants else [])]:
            print_row(name, f"Routebook, {variant}", measure_routebook(cards, rows, variant))
        if not options.no_peer:
            for setting, figures in run(*peers.command("semantic", cards, rows)).items():
                print_row(name, f"semantic-router, {setting}", figures)


if __name__ == "__main__":
    main()
