"""Routing accuracy and CPU time on labelled sets, beside semantic-router in the same run.

    uv run python -m bench.routing SETS [--only SET...] [--variants NAME...] [--no-peer]

SETS has a folder for each set, with `agents.json` (a list of agent cards), `dev.jsonl` (the rows of
`routebook eval`) and perhaps `history.jsonl` (more rows, to learn from). In --only, ROWS:CARDS is
the rows of one set and the cards of another. The peer installs into an environment of its own,
which needs `uv`.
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
from bench.routing_sets import read_rows

GRADES = ["low", "medium", "high"]
VARIANTS = {
    "cards": "the cards as they are",
    "history": "the cards and all of the history",
    "history-1000": "the cards and its first 1,000 rows",
    "history-of-half": "the cards and the history of every second agent",
    "words": "no sentence model",
    "classes": "random cost and latency classes",
    "half-bare": "no examples on every second card",
    "bare": "no examples on any card",
}
COLUMNS = {
    "accuracy": "Right %",
    "out_of_scope_recall": "Out of scope refused %",
    "sure": "Sure %",
    "accuracy_of_sure": "Right among the sure %",
    "calibration_error": "Calibration error %",
    "split": "Single requests split %",
    "all_agents_found": "Both agents found %",
}


def write_config(cards, folder, variant):
    chance = random.Random(0)
    agents = {}
    for number, card in enumerate(cards):
        if variant == "bare" or (variant == "half-bare" and number % 2):
            card = card | {"skills": [skill | {"examples": []} for skill in card["skills"]]}
        (folder / f"{number}.json").write_text(json.dumps(card))
        agent = agents[card["name"]] = {"url": "http://127.0.0.1:1", "card": f"{number}.json"}
        if variant == "classes":
            agent |= {"cost_class": chance.choice(GRADES), "latency_class": chance.choice(GRADES)}
    model = "none" if variant == "words" else "default"
    path = folder / "routebook.toml"
    path.write_text(tomli_w.dumps({"agents": agents, "matcher": {"model": model}}), "utf-8")
    return path


def write_history(history, cards, folder, variant):
    rows = read_rows(history)[: 1_000 if variant == "history-1000" else None]
    if variant == "history-of-half":
        taught = {card["name"] for card in cards[::2]}
        rows = [row for row in rows if row["agent"] in taught]
    path = folder / "history.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(*command):
    done = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def measure_routebook(cards_file, rows_file, variant):
    cards = json.loads(cards_file.read_bytes())
    with tempfile.TemporaryDirectory() as name:
        folder, routed = Path(name), Path(name, "routed.jsonl")
        options = ["-c", write_config(cards, folder, variant), "--rows", routed, "--json"]
        if variant.startswith("history"):
            history = cards_file.with_name("history.jsonl")
            options += ["--learn", write_history(history, cards, folder, variant)]
        figures = run(sys.executable, "-m", "routebook", "eval", rows_file, *options)
        single = [bool(row["also"]) for row in read_rows(routed) if len(row["expected"]) < 2]
    default = next(each for each in figures["thresholds"] if each["min_confidence"] == 0.8)
    return figures | default | {"sure": 1 - default["unsure"], "split": sum(single) / len(single)}


def print_row(name, router, figures):
    cells = ["" if figures.get(key) is None else f"{100 * figures[key]:.1f}" for key in COLUMNS]
    cpu = f"{figures['us_per_task']:,.0f}" if "us_per_task" in figures else ""
    print("|", " | ".join([name, router, *cells, cpu]), "|", flush=True)


def main():
    variants = "\n".join(f"{name}: {meaning}" for name, meaning in VARIANTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sets", type=Path)
    parser.add_argument("--only", nargs="+", metavar="SET")
    parser.add_argument(
        "--variants", nargs="+", default=["cards"], choices=VARIANTS, metavar="NAME", help=variants
    )
    parser.add_argument("--rows", default="dev", help="the name of each set's file of rows")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    names = options.only or sorted(one.parent.name for one in options.sets.glob("*/agents.json"))
    if not names:
        parser.error(f"no folder in {options.sets} has an agents.json")

    print("| Set | Router |", " | ".join(COLUMNS.values()), "| CPU µs a task |")
    print("|---|---|" + "--:|" * (len(COLUMNS) + 1))
    for name, _, cards_of in (each.partition(":") for each in names):
        cards = options.sets / (cards_of or name) / "agents.json"
        rows = options.sets / name / f"{options.rows}.jsonl"
        for variant in options.variants:
            if cards.with_name("history.jsonl").exists() or not variant.startswith("history"):
                print_row(name, f"Routebook, {variant}", measure_routebook(cards, rows, variant))
        if not options.no_peer:
            for setting, figures in run(*peers.command("semantic", cards, rows)).items():
                print_row(name, f"semantic-router, {setting}", figures)


if __name__ == "__main__":
    main()
