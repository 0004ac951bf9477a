"""The CPU time of `Router.route`, beside semantic-router with the same int8 model and examples.

    uv run python -m bench.router SET

SET is a folder with `agents.json` (a list of agent cards), `history.jsonl` (the examples) and
`dev.jsonl` (the tasks). Each task is routed once, and none is an example. The two routers take
turns, so that both meet the same load on the machine. The peer needs `uv`.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import routebook
from bench import peers
from bench.routing import write_config
from bench.routing_sets import read_rows
from bench.system import driver
from bench.tables import table

WARM_UP, TURN = 20, 200  # tasks


def new_rows(folder, cards):
    """Return the rows whose text is no example and no other row's, in a fixed random order."""
    known = {row["text"] for row in read_rows(folder / "history.jsonl")}
    known |= {text for card in cards for skill in card["skills"] for text in skill["examples"]}
    by_text = {row["text"]: row for row in read_rows(folder / "dev.jsonl")}
    rows = [row for text, row in by_text.items() if text not in known]
    random.Random(0).shuffle(rows)
    return rows


def timed(router):
    """Return a function that answers as the peer's driver does."""

    def ask(texts):
        began = time.process_time()
        picks = [router.route(text).selected_agent for text in texts]
        return {"picks": picks, "cpu_s": time.process_time() - began}

    return ask


def race(contestants, rows):
    """Return each contestant's name, CPU µs a task, and percentage of right answers."""
    cpu_s, right = dict.fromkeys(contestants, 0), dict.fromkeys(contestants, 0)
    for ask in contestants.values():
        ask(texts=[row["text"] for row in rows[:WARM_UP]])
    rows = rows[WARM_UP:]
    for turn in (rows[start : start + TURN] for start in range(0, len(rows), TURN)):
        for name, ask in contestants.items():
            answer = ask(texts=[row["text"] for row in turn])
            cpu_s[name] += answer["cpu_s"]
            pairs = zip(turn, answer["picks"], strict=True)
            right[name] += sum(row["agent"] == pick for row, pick in pairs)
    return [(name, 1e6 * cpu_s[name] / len(rows), 100 * right[name] / len(rows)) for name in cpu_s]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("set", type=Path)
    folder = parser.parse_args().set
    cards_file, history = folder / "agents.json", folder / "history.jsonl"
    cards = json.loads(cards_file.read_bytes())
    with (
        driver(peers.command("semantic_timed", cards_file, history)) as (peer, _),
        tempfile.TemporaryDirectory() as name,
        routebook.Router.from_config(write_config(cards, Path(name), "history")) as router,
    ):
        router.learn(history)
        contestants = {"Router.route": timed(router), "semantic-router, int8": peer}
        ours, theirs = race(contestants, new_rows(folder, cards))
    print(table(["", "CPU µs a task", "Right %"], [ours, theirs]))
    print(f"\nRouter.route takes {ours[1] / theirs[1]:.2f} of the peer's time.")


if __name__ == "__main__":
    main()
