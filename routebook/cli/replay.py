"""`routebook replay`."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from routebook.cli.options import NATS, Json, Nats, Since, Until
from routebook.cli.printing import one_line, print_json, say
from routebook.cli.sources import (
    SHOWN,
    From,
    open_source,
    print_caveats,
    print_problems,
    reading,
    suggesting_from,
)
from routebook.replay import recompute
from routebook.replay.recompute import ReplayReport
from routebook.replay.rematch import Rematched
from routebook.replay.wording import count, utc
from routebook.schemas.errors import InvalidInput
from routebook.schemas.tasks import check_id

if TYPE_CHECKING:
    from routebook.replay.what_if import WhatIfReport


async def replay(
    task_id: str | None = None,
    /,
    *,
    since: Since = None,
    until: Until = None,
    what_if: Path | None = None,
    list_moved: Annotated[bool, Parameter(name="--list")] = False,
    csv: bool = False,
    rematch: bool = False,
    skip_content: bool = False,
    file: From = None,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Make past decisions again from the log, and compare. No agent or LLM is called.

    routebook replay
    routebook replay ticket-7 --from audit.jsonl
    routebook replay --since 7d --what-if routebook.toml

    Parameters
    ----------
    task_id
        One task's id. Default: every task.
    what_if
        A routebook.toml. Show which past tasks it would have sent elsewhere.
    list_moved
        With --what-if, also list every task that would have moved. --json always does.
    csv
        With --what-if, print only those tasks, as CSV for a spreadsheet.
    rematch
        Also rerun the matcher, where the text and the model are available, and report drift.
    skip_content
        Read the log alone, and do not check tasks' content against their digests.
    """
    if task_id is not None:
        check_id(task_id)
    if (list_moved or csv) and not what_if:
        raise InvalidInput("--list and --csv go with --what-if; `routebook tasks` lists decisions")
    if csv and json:
        raise InvalidInput("give --json or --csv, and not both")
    if what_if:
        if rematch:
            raise InvalidInput("--what-if reruns the matcher where it must; leave out --rematch")
        from routebook.cli.what_if import print_moved_csv, print_what_if

        tried = await _try_config(what_if, task_id, since, until, file, nats)
        if json or csv:
            (print_json if json else print_moved_csv)(tried)
        else:
            print_what_if(tried, list_moved=list_moved)
        return 0 if tried.ok else 1
    with suggesting_from(task_id, file):
        async with (
            open_source(file, nats, or_receipt=not rematch) as source,
            reading(source, "Replaying") as progress,
        ):
            report = await recompute.replay(
                source,
                task_id,
                since=since,
                until=until,
                rematch=rematch,
                check_content=not skip_content,
                progress=progress,
            )
    (print_json if json else print_replay)(report)
    return 0 if report.ok else 1


async def _try_config(
    path: Path,
    task_id: str | None,
    since: datetime | None,
    until: datetime | None,
    file: Path | None,
    nats: Nats,
) -> "WhatIfReport":
    from routebook.cli.what_if import registry_for
    from routebook.client.configs import read_config
    from routebook.replay.what_if import what_if

    config = read_config(path)
    async with open_source(file, nats) as source:
        other = await registry_for(source, config)
        async with reading(source, "Trying") as progress:
            return await what_if(
                source, other, task_id, since=since, until=until, progress=progress
            )


def print_replay(report: ReplayReport) -> None:
    say(report.summary)
    for each in report.divergences[:SHOWN]:
        where = f"attempt {each.attempt}, position {each.position}, {utc(each.time)}"
        say("\n" + one_line(f"Task {each.task_id} diverged ({where}):"))
        for difference in each.differences:
            say(f"  {one_line(difference)}")
    if report.diverged > SHOWN:
        say(f"\n{report.diverged - SHOWN:,} more diverged; --json lists the first hundred.")
    print_problems(report.problems)
    if report.rematch:
        _print_rematch(report.rematch)
    if report.checked:
        for heading, items in (
            ("Recomputed", report.recomputed),
            ("Taken as recorded", report.taken_as_recorded),
        ):
            say(f"\n{heading}:")
            say("\n".join(f"  {item}" for item in items))
    print_caveats(report.caveats)


def _print_rematch(rematch: Rematched) -> None:
    say(
        f"\nMatched {count(rematch.checked, 'text')} again: {rematch.same:,} the same, "
        f"{rematch.drifted:,} drifted, {rematch.changes_choice:,} enough to change the choice."
    )
    for drift in rematch.drifts[:SHOWN]:
        other = drift.matcher != drift.logged_matcher
        matchers = f" ({drift.logged_matcher} then, {drift.matcher} now)" * other
        effect = ", which changes the choice" * drift.changes_choice
        say("  " + one_line(f"{drift.task_id}: a fit moved by {drift.gap:.4f}{effect}{matchers}"))
    if rematch.no_text:
        say(
            f"{rematch.no_text:,} had no text: it was erased or dropped, "
            "or the export was made without --with-content."
        )
    if rematch.no_model:
        say(f"{rematch.no_model:,} needed a model that is not available.")
