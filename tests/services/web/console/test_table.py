"""The task index, its search and its counts, against a plain reading of the same events."""

import random
from collections import Counter

import pytest

from routebook.schemas.choices import Choice, Observations, Request, Tokens, Verdict
from routebook.schemas.errors import InvalidInput
from routebook.schemas.events import Decided, Finished, Received
from routebook.services.web.console import charts
from routebook.services.web.console.traffic import measure
from routebook.store import task_blocks
from routebook.store.task_index import TaskIndex
from routebook.store.task_search import Query, search

START_MS = 1_767_258_000_000  # 2026-01-01 09:00 UTC
TASKS = 300


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(task_blocks, "BLOCK_TASKS", 16)


def history(chance):
    """Tasks whose lives overlap; and for each, newest first, what its row must say."""
    timed, truth = [], []
    for number in range(TASKS):
        name, at, route = f"täsk/{number}", START_MS + 1000 * number, chance.choice("xy")
        timed.append(Received(at, name, number + 1, "", Request(route)))
        row = {"task_id": name, "at": at, "route": route, "agent": "", "method": "", "tokens": 0}
        for attempt in range(1, chance.choice((1, 2, 2, 3))):
            at += chance.randrange(1, 40_000)
            agent, method = chance.choice("abc"), chance.choice(("structured", "llm_tiebreaker"))
            verdict = Verdict((), tokens=Tokens(100, 7)) if method == "llm_tiebreaker" else None
            choice, observed = Choice(agent, method, 5000), Observations(verdict=verdict)
            timed.append(Decided(at, name, attempt, 0, 1, route, choice, observed))
            row |= {"agent": agent, "method": method, "tokens": row["tokens"] + 107 * bool(verdict)}
        row |= {"status": chance.choice(("completed", "failed", "open")), "took_ms": None}
        if row["status"] != "open":
            at += chance.randrange(1, 40_000)
            timed.append(Finished(at, name, 0, "", row["status"]))
            row["took_ms"] = at - row["at"]
        truth.append(row)
    return sorted(timed, key=lambda event: event.at), truth[::-1]


def indexed(events, chance):
    """Blocks are packed now and then, while some of their tasks are still open."""
    index = TaskIndex()
    for event in events:
        index.add([event], flush_rows=chance.randrange(1, 100))
        if chance.random() < 0.02:
            list(index.blocks())
    return index


async def all_pages(table, query):
    rows, found = [], await search(table, query)
    while True:
        assert found.newer == len(rows)
        if rows:
            assert (await search(table, query, found.previous)).rows == rows[-50:]
        rows += found.rows
        if not found.has_older:
            assert found.total == len(rows)
            return rows
        found = await search(table, query, rows[-1].sequence)


@pytest.mark.parametrize("seed", range(10))
async def test_rows_are_the_same_whenever_they_were_written(seed):
    events, truth = history(chance := random.Random(seed))
    table = indexed(events, chance)
    fields = ("task_id", "at", "route", "agent", "method", "status", "took_ms")
    rows = await all_pages(table, Query())
    assert [[getattr(r, f) for f in fields] for r in rows] == [
        [r[f] for f in fields] for r in truth
    ]


@pytest.mark.parametrize(
    ("given", "holds"),
    [
        ({"id": " äsk/1 "}, lambda r: "/1" in r["task_id"]),
        ({"agent": "a", "route": "y"}, lambda r: (r["agent"], r["route"]) == ("a", "y")),
        ({"status": "open"}, lambda r: r["status"] == "open"),
        ({"method": "llm_tiebreaker"}, lambda r: r["method"] == "llm_tiebreaker"),
        ({"agent": "(none)"}, lambda r: not r["agent"]),
        ({"status": "open, FAILED"}, lambda r: r["status"] != "completed"),
        ({"tokens": "yes"}, lambda r: r["tokens"]),
        ({"since": "2026-01-01", "until": "2026-01-01"}, lambda r: True),
        ({"until": "2026-1-1 9:02"}, lambda r: r["at"] < START_MS + 120_000),
        ({"since": "today"}, lambda r: False),
        ({"until": "0:00"}, lambda r: True),
        ({"agent": "nobody"}, lambda r: False),
        ({"since": "2026-01-01 09:01"}, lambda r: r["at"] >= START_MS + 60_000),
        ({"until": "2026-01-01T10:01:00+01:00"}, lambda r: r["at"] < START_MS + 60_000),
    ],
)
async def test_search(given, holds):
    events, truth = history(chance := random.Random(0))
    rows = await all_pages(indexed(events, chance), Query.parse(given))
    assert [row.task_id for row in rows] == [row["task_id"] for row in truth if holds(row)]


async def test_a_repeated_search_sees_new_tasks():
    table = TaskIndex()
    for number, (name, part, total) in enumerate(
        [("ab", "a", 1), ("b", "a", 1), ("ca", "a", 2), ("bb", "b", 3)]
    ):
        table.add([Received(START_MS, name, number + 1, "", Request())])
        assert (await search(table, Query(part))).total == total


@pytest.mark.parametrize(
    "given", [{"since": "01/02/2026"}, {"until": "2026-13-45"}, {"since": "1h", "until": "2h"}]
)
def test_a_time_that_makes_no_sense_is_refused(given):
    with pytest.raises(InvalidInput):
        Query.parse(given)


async def test_counts_and_charts():
    events, truth = history(chance := random.Random(1))
    table = indexed(events, chance)
    traffic = await measure(table, Query(), START_MS, START_MS + 1000 * TASKS)
    for column in ("agent", "route", "status", "method"):
        assert traffic.totals[column] == Counter(row[column] for row in truth)
    assert traffic.tokens_spent == sum(row["tokens"] for row in truth)
    took_ms = sorted(row["took_ms"] for row in truth if row["took_ms"])
    assert traffic.median_ms == pytest.approx(took_ms[(len(took_ms) - 1) // 2], rel=0.01)

    chart = charts.outcomes(traffic).wide()
    assert (chart.step_ms, chart.top, len(chart.bars)) == (5000, 6, 60)
    for bar in chart.bars:
        assert sum(height for *_, height in bar.pieces) == pytest.approx(100 * 5 / 6)
    assert sum(series.total for series in charts.ties(traffic).series) == traffic.ties > 0
