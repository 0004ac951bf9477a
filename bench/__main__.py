"""Measures Routebook beside its peers, and writes the tables of docs/benchmarks.md.

    uv run python -m bench [--only peers|growth] [--server PROGRAM]... [--write]

It needs uv, PostgreSQL's programs, and a machine that is doing nothing else.
"""

import argparse
import os
import platform
import re
import sys
from pathlib import Path

import uvloop

from bench import commands, deciding, growth, tasks, workload
from bench.tables import figure, table
from routebook.services.local_server import find_program

PAGE = Path("docs/benchmarks.md")
REPLAYED = 200_000


def verdict(value, target, goal=None):
    """For a value of which more is better."""
    if goal is not None and value >= goal:
        return "goal met"
    return "**missed**" if value < target else "met" if goal is None else "target met"


def task_rows(contestants):
    def rows(label, has_model, runs, key, unit, target, goal):
        field = [one for one in contestants if one.has_model == has_model]
        peers = (one for one in field if one.is_peer)
        peer = max(peers, key=lambda one: tasks.middle(one.busy, "per_s"))
        theirs = tasks.middle(getattr(peer, runs), key)
        for one in (one for one in field if not one.is_peer):
            ours = tasks.middle(getattr(one, runs), key)
            times = ours / theirs if key == "per_s" else theirs / ours
            yield [
                f"{label}, {one.name.removeprefix('Routebook on ')}",
                f"{figure(ours)}{unit}",
                f"{peer.name}: {figure(theirs)}{unit}",
                f"{times:.1f} times as fast",
                f"{target}; {goal}",
                verdict(times, target, goal),
            ]

    yield from rows("Tasks a second, words matcher", False, "busy", "per_s", "", 8, 10)
    yield from rows("Tasks a second, default matcher", True, "busy", "per_s", "", 5, 10)
    yield from rows("A lone task, words matcher", False, "lone", "median_ms", " ms", 2, 3)


def decide_row(decided):
    ours, theirs = decided[deciding.OURS, 1000], decided[deciding.PEER, 1000]
    return [
        "`decide` among 1,000 agents",
        f"{figure(ours)} µs",
        f"JamJet: {figure(theirs)} µs",
        f"{figure(theirs / ours)} times as fast",
        "10",
        verdict(theirs / ours, 10),
    ]


def replay_row(rates):
    times = rates["decode"] / rates["replay"]
    return [
        "Decisions replayed a second, from a file",
        rates["replay"],
        f"Only decoding it: {figure(rates['decode'])}",
        f"{times:.1f} times as long",
        "4; 3",
        verdict(-times, -4, -3),
    ]


def start_up_rows(times):
    for label, name, allowed_s in (("`routebook --help`", "help", 0.15), ("`send`", "send", 0.3)):
        more_s = times[name] - times["python"]
        yield [
            label,
            f"{times[name]:.3f} s",
            f"`python -c pass`: {times['python']:.3f} s",
            f"{more_s:.3f} s more",
            f"{allowed_s}",
            verdict(allowed_s, more_s),
        ]


def beside_peers(options):
    cards, texts = workload.labelled_set(options.set) if options.set else workload.help_desk()
    servers, rounds = options.server or [find_program()], options.rounds
    contestants = tasks.race(cards, texts, servers, rounds, options.seconds)
    decided = deciding.race(rounds, options.seconds / 40)
    rows = [
        *task_rows(contestants),
        decide_row(decided),
        replay_row(commands.replays(REPLAYED, rounds)),
        *start_up_rows(commands.start_ups(cards, texts[0], 3 * rounds)),
    ]
    return {
        "summary": table(["", "Routebook", "Beside", "That is", "Target; goal", ""], rows),
        "tasks": tasks.details(contestants),
        "decide": deciding.details(decided),
    }


def write_page(tables):
    page = PAGE.read_text("utf-8")
    for name, text in tables.items():
        before, _, after = re.split(
            rf"(?s)(?<=<!-- {name} -->\n)(.*?)(?=<!-- end -->)", page, maxsplit=1
        )
        page = f"{before}\n{text}\n\n{after}"
    PAGE.write_text(page, "utf-8")


def main():
    parts = {"peers": beside_peers, "growth": lambda _: uvloop.run(growth.tables())}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--server", action="append", help="a nats-server to race; repeat it")
    parser.add_argument("--set", type=Path, help="race on one of bench.routing's labelled sets")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of load in each round")
    parser.add_argument("--write", action="store_true", help=f"put the tables into {PAGE}")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # else each start would compile afresh
    machine = f"{platform.system()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(f"{machine}, load {os.getloadavg()[0]:.2f}", file=sys.stderr)
    for name in [options.only] if options.only else parts:
        tables = parts[name](options)
        print(*tables.values(), sep="\n\n", end="\n\n", flush=True)
        if options.write:
            write_page(tables)


if __name__ == "__main__":
    main()
