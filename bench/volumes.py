"""How the cost of a command grows with the tasks, examples and children that it works on."""

import json
import random
import resource
import sys
import time

import routebook
from bench.commands import seconds
from bench.system import ROUTEBOOK, busy_s, routebook_up
from bench.tables import table
from bench.workload import DESKS

SIZES = (100, 1000)
EXAMPLES_PER_TASK = 7
CHILDREN = 8

ROUTES = """
[routes.held]
on_unsure = "review"

[routes.split]
split = true
"""

# They run in this order, in the folder that `write_inputs` has filled.
COMMANDS = {
    "`send --file`, *n* tasks for each of two people": "send --file tasks.jsonl",
    "`tasks --csv`": "tasks --csv",
    "`tasks --search`": "tasks --search invoice --csv",
    "`receipt`": "receipt ada-0 receipt.jsonl",
    "`export --user`": "export ada.jsonl --user ada",
    "`erase --user`": "erase --user ada",
    "`archive`": "archive archive --before now --with-content",
    "`export --user`, archived": "export bob.jsonl --user bob",
    "`erase --user`, archived": "erase --user bob",
    "`send --file`, *n*/10 tasks to split": "send --file parents.jsonl --route split",
}
WITH_HELD_TASKS = {
    "`review`, *n* held tasks": f"review --json --limit {max(SIZES)}",
    "`deny`": "deny held-0",
    "`approve`": "approve held-1 --agent invoices",
    f"`learn`, {EXAMPLES_PER_TASK}*n* examples": "learn examples.jsonl",
    "`learn --list`": "learn --list",
    "`route`": "route invoice",
    "`learn --forget`": "learn --forget examples.jsonl",
}


def write_inputs(folder, size, texts):
    chance = random.Random(size)
    requests = [(name, text) for name, desk in DESKS.items() for text in desk[2].split("|")]
    clauses = [shown.partition("|")[0].removesuffix("?") + "." for _, shown, _ in DESKS.values()]
    files = {
        "tasks": [
            {"id": f"{user}-{n}", "text": chance.choice(texts), "user_id": user}
            for n in range(size)
            for user in ("ada", "bob")
        ],
        "parents": [
            {"text": " ".join(chance.sample(clauses, CHILDREN))} for _ in range(size // 10)
        ],
        "held": [{"id": f"held-{n}", "text": f"Zebra {n}"} for n in range(size)],
        "examples": [
            {"text": f"{text}, ticket {n}", "agent": name}
            for n, (name, text) in enumerate(chance.choices(requests, k=EXAMPLES_PER_TASK * size))
        ],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def cost(up, line):
    """Seconds by the clock, and CPU seconds of the command, the services and the server."""

    def cpu_s():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) + busy_s(up)

    before_s = cpu_s()
    taken_s = seconds(*ROUTEBOOK, *line.split(), "--nats", up.url, cwd=up.config.parent)
    return taken_s, cpu_s() - before_s


def wait_until_held(up, count):
    with routebook.connect(up.url) as book:
        for _ in range(600):
            if book.review(limit=1).total == count:
                return
            time.sleep(0.1)
    sys.exit(f"not all of the {count:,} tasks were held")


def costs(size, cards, texts, agent_url):
    with routebook_up(cards, agent_url, "none") as up:
        write_inputs(up.config.parent, size, texts)
        up.config.write_text(up.config.read_text() + ROUTES)
        cost(up, f"apply {up.config.name}")
        figures = {name: cost(up, line) for name, line in COMMANDS.items()}
        cost(up, "send --file held.jsonl --route held --no-wait")
        wait_until_held(up, size)
        return figures | {name: cost(up, line) for name, line in WITH_HELD_TASKS.items()}


def details(cards, texts, agent_url):
    runs = [costs(size, cards, texts, agent_url) for size in SIZES]
    headings = [f"*n* = {size:,}, {unit}" for size in SIZES for unit in ("s", "CPU s")]
    rows = ([name, *(value for run in runs for value in run[name])] for name in runs[0])
    return table(["Command", *headings], rows)
