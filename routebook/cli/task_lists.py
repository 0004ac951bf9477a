"""`routebook tasks`."""

from collections.abc import Callable
from contextlib import aclosing
from operator import attrgetter
from typing import Annotated

from cyclopts import Group, Parameter

from routebook.cli.options import NATS, Json, Nats, person_in
from routebook.cli.printing import json_line, one_line, warn
from routebook.cli.sources import From, open_source
from routebook.cli.spreadsheets import csv_printer
from routebook.replay.task_lists import Filter, list_tasks
from routebook.schemas.errors import InvalidInput
from routebook.schemas.task_lists import ListedTask

FILTER = Parameter(group=Group("Filters", sort_key=1))
Text = Annotated[str | None, FILTER]
Printer = Callable[[list[ListedTask]], None]

_TABLE_TASKS = 50
_TEXT_CHARS = 60
_HEADINGS = ("Received (UTC)", "Id", "Route", "Agent", "Method", "Confidence", "Status", "Took")


async def tasks(
    *,
    search: Text = None,
    id: Text = None,
    agent: Text = None,
    route: Text = None,
    status: Annotated[list[str] | None, FILTER] = None,
    method: Annotated[list[str] | None, FILTER] = None,
    producer: Text = None,
    conversation: Text = None,
    user_id: Text = None,
    certainty: Text = None,
    unsure: Annotated[bool, FILTER] = False,
    tokens: Annotated[bool, FILTER] = False,
    since: Text = None,
    until: Text = None,
    limit: Annotated[int | None, Parameter(alias="-n")] = None,
    with_content: bool = False,
    file: From = None,
    json: Json = False,
    csv: bool = False,
    nats: Nats = NATS,
) -> None:
    """List tasks, newest first, with the console's filters.

    routebook tasks --status failed,unknown --since 2h
    routebook tasks --from audit.jsonl --agent billing --csv > billing.csv

    Parameters
    ----------
    search
        Words that the text must have. This reads every task, so it is slow on a long history.
    id
        Any part of the id.
    agent
        The agent of the last attempt, or (none).
    route
        The route.
    status
        open, or how the task ended. Repeat it, or put commas between.
    method
        How the agent was chosen, such as llm_tiebreaker.
    producer
        The user who sent it.
    conversation
        The conversation's name.
    user_id
        The person whom it concerns. --user means the same, unless it goes with a password.
    certainty
        sure, unsure, llm, reviewer or corrected: how certain the choice of agent was.
    unsure
        Only tasks whose decision was unsure.
    tokens
        Only tasks for which an LLM's tokens were spent.
    since
        From this time: 2h (ago), today, 15:10, 2030-01-31 or 2030-01-31T17:00:00Z.
    until
        Before this time. A date includes that day.
    limit
        The most tasks to list. Default: 50 in a table, and all with --json or --csv.
    with_content
        Also give each task's text. Erasure cannot reach what you save.
    csv
        Print CSV for a spreadsheet. Times are in UTC.
    """
    if json and csv:
        raise InvalidInput("give --json or --csv, and not both")
    user_id, nats = person_in(user_id, nats)
    filters: dict[str, Filter] = {
        "search": search,
        "id": id,
        "agent": agent,
        "route": route,
        "status": status,
        "method": method,
        "producer": producer,
        "conversation": conversation,
        "user_id": user_id,
        "certainty": certainty,
        "unsure": unsure or None,
        "tokens": tokens or None,
        "since": since,
        "until": until,
    }
    is_cut = limit is None and not (json or csv)
    begin = _json if json else _csv if csv else _table
    printer, listed = None, 0
    async with (
        open_source(file, nats) as source,
        aclosing(
            list_tasks(source, filters, _TABLE_TASKS if is_cut else limit, with_content)
        ) as pages,
    ):
        async for page in pages:
            printer = printer or begin(with_content)
            printer(page)
            listed += len(page)
    if not listed:
        begin(with_content)  # a CSV file still has its header
        warn("No task matches.")
    elif is_cut and listed == _TABLE_TASKS:
        warn(f"These are the latest {listed}; --limit, --json or --csv lists more.")


def _json(_: bool) -> Printer:
    return lambda page: print("\n".join(map(json_line, page)), flush=True)


def _csv(with_content: bool) -> Printer:
    fields = [name for name in ListedTask.__struct_fields__ if with_content or name != "text"]
    print_rows, values_of = csv_printer(fields), attrgetter(*fields)
    return lambda page: print_rows(map(values_of, page))


def _table(with_content: bool) -> Printer:
    """Return a printer of table rows. The first page sets the widths of the columns."""
    widths: list[int] = []

    def print_page(page: list[ListedTask]) -> None:
        rows = [
            _cells(task) + [one_line(task.text or "-", _TEXT_CHARS)] * with_content for task in page
        ]
        if not widths:
            rows.insert(0, [*_HEADINGS, *["Text"] * with_content])
            widths.extend(max(map(len, column)) for column in zip(*rows, strict=True))
        print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))

    return print_page


def _cells(task: ListedTask) -> list[str]:
    return [
        f"{task.received_at:%Y-%m-%d %H:%M:%S}",
        one_line(task.full_id),
        *(one_line(name or "-") for name in (task.route, task.agent, task.method)),
        "-" if task.confidence is None else f"{task.confidence:.2f}" + " unsure" * task.unsure,
        task.status + ", erased" * task.erased,
        "-" if task.duration_ms is None else f"{task.duration_ms / 1000:,.2f} s",
    ]
