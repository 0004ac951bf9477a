"""Odd words on the command line give an exit status and a message, and never a traceback."""

import pytest

from tests.cli.running import run

HALF = "a\udcffb"  # how Python reads an argument that is not UTF-8
LINES = [
    *(
        ["send", "refund", f"--{option}", None]
        for option in ("id", "conversation", "agent", "route")
    ),
    *(["send", "refund", f"--{option}", None] for option in ("deadline", "metadata")),
    *([verb, None] for verb in ("send", "cancel", "retry", "explain", "replay", "erase", "result")),
    ["pause", None],
    ["erase", "--conversation", None],
    ["feedback", None, "--agent", "billing"],
    ["feedback", "known", "--agent", None, "--rerun"],
    ["apply", "routebook.toml", "--by", None, "-m", None],
    ["replay", "--since", None],
    ["verify", "--key", None],
    ["watch", "results", "--count", "1", "--durable", None],
]


@pytest.mark.parametrize("word", [HALF, "\x1b[2J\n..", "x" * 5000], ids=["half", "escape", "long"])
async def test_no_command_crashes(running, word, monkeypatch):
    monkeypatch.chdir(running.folder)
    await running.book.ask("Please refund my invoice", id="known")
    server = ["--nats", running.settings.url, "--namespace", running.names.namespace]
    for line in LINES:
        done = await run(*(word if each is None else each for each in line), *server)
        assert done.status in (0, 1, 2), line
        assert done.status == 0 or done.err or done.out, line
        assert "\x1b" not in done.out + done.err, line
    await running.still_works()
