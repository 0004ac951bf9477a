"""`routebook tasks`, the clients' `tasks`, and the CSV that they print."""

import csv
import io
from datetime import UTC, date, datetime, timedelta

import pytest

import routebook
from routebook.cli.spreadsheets import csv_printer
from routebook.replay import task_lists
from tests.cli.running import run
from tests.support.office import DNS, REFUND
from tests.support.system import agents_toml, write_config


def rows_of(done):
    assert done.out.startswith("\ufeff")
    return list(csv.DictReader(io.StringIO(done.out[1:], newline="")))


async def test_live_and_from_a_file_list_the_same_tasks(office, tmp_path, monkeypatch):
    book, formula = office.book, '=HYPERLINK("x")'
    await book.ask(REFUND, id="1234567890123456789", user_id="ada")
    await book.ask(DNS, id="환불-é", conversation="ticket-7")
    await book.ask(f"=1+1, {REFUND}", id=formula)
    await book.ask("Zebra quilting jamboree", id="nobody")
    await book.erase("nobody")
    newest_first = ["nobody", formula, "환불-é", "1234567890123456789"]
    monkeypatch.setattr(task_lists, "PAGE_TASKS", 3)

    async def ids(**filters):
        return [task.task_id async for task in book.tasks(**filters)]

    assert await ids() == newest_first
    assert await ids(limit=1) == ["nobody"]
    assert await ids(agent="billing", status="completed") == [formula, "1234567890123456789"]
    assert await ids(conversation="ticket-7") == await ids(agent="Network") == ["환불-é"]
    assert await ids(since="yesterday", until="2999-01-31") == newest_first
    assert await ids(until=date(2020, 1, 31)) == await ids(status="Input-Required") == []
    assert await ids(user_id="ada") == await ids(search="refund", id="789") == newest_first[3:]
    assert await ids(user_id="bob") == await ids(since=datetime.now(UTC) + timedelta(1)) == []
    with pytest.raises(routebook.InvalidInput, match="did you mean status"):
        await ids(statuss="open")

    file = tmp_path / "audit.jsonl"
    assert (await run("export", file, "--with-content")).status == 0
    live = await run("tasks", "--csv", "--with-content")
    assert live.out == (await run("tasks", "--csv", "--with-content", "--from", file)).out
    rows = rows_of(live)
    assert [row["task_id"] for row in rows] == [
        "nobody",
        f"'{formula}",
        "환불-é",
        "'1234567890123456789",
    ]
    assert [row["text"] for row in rows] == ["", f"'=1+1, {REFUND}", DNS, REFUND]
    assert datetime.strptime(rows[0]["received_at"], "%Y-%m-%d %H:%M:%S")

    (listed,) = (await run("tasks", "--json", "--from", file, "--agent", "network")).rows
    assert (listed["task_id"], listed["status"], listed["attempts"]) == ("환불-é", "completed", 1)
    heading, line = (await run("tasks", "--status", "unroutable")).out.splitlines()
    assert line[heading.index("Status") :].startswith("unroutable, erased")
    assert rows_of(await run("tasks", "--csv", "--agent", "absent")) == []
    assert (await run("tasks", "--status", "done")).status == 2
    assert (await run("tasks", "--from", file, "--user", "ada")).status == 2

    file.write_bytes(file.read_bytes()[:-200])
    assert (await run("tasks", "--from", file)).status == 1


CONVERTED = ["=A1", " =A1", "+1", "-x", "@SUM(A1)", "\tx", "\uff1dA1", "'x", "007", "12e34", "3-4"]
CONVERTED += ["2030-01-31", "MARCH1", "1 Sep", "5 pm", "TRUE", "50%", "#N/A"]


@pytest.mark.parametrize("text", CONVERTED)
def test_text_that_a_spreadsheet_would_change_is_marked_as_text(text, capsys):
    csv_printer(["a", "b", "c"])([[text, "ticket-7", 0.5]])
    assert list(csv.reader(io.StringIO(capsys.readouterr().out)))[1] == [
        f"'{text}",
        "ticket-7",
        "0.5",
    ]


async def test_what_if_lists_every_task_that_would_move(office, tmp_path):
    moved = [f"refund-{number}" for number in range(5)]
    for task_id in moved:
        await office.book.ask(REFUND, id=task_id)
    await office.book.ask(DNS, id="stays")
    config = write_config(tmp_path / "other.toml", agents_toml({"network": office.network.url}))
    rows = rows_of(await run("replay", "--what-if", config, "--csv"))
    assert [(row["task_id"], row["from"]) for row in rows] == [(each, "billing") for each in moved]
    listed = (await run("replay", "--what-if", config, "--list")).out
    assert "".join(f"\n  {each}" for each in moved) in listed and "  stays" not in listed
