"""`routebook review`, `approve` and `deny`."""

from datetime import UTC, datetime
from typing import Annotated

import msgspec
from cyclopts import Parameter

from routebook.cli.options import ID, NATS, Json, Nats
from routebook.cli.printing import json_line, one_line, print_json, print_table, say, warn
from routebook.schemas.control import HeldTask, Reviewed
from routebook.schemas.errors import InvalidInput

By = Annotated[str | None, Parameter(help="Your name for the log, if you sign in as no user.")]

_PAGE_TASKS = 1_000
_TEXT_CHARS = 60
_REASONS = {"approval": "needs approval", "unsure": "unsure", "strategy_failed": "strategy failed"}


async def review(
    task_id: Annotated[str | None, Parameter(name="ID")] = None,
    /,
    *,
    route: str | None = None,
    limit: int = 50,
    after: int = 0,
    json: Json = False,
    nats: Nats = NATS,
) -> None:
    """List the tasks that are held for a reviewer, oldest first, or show one in full.

    routebook review
    routebook review ticket-7

    Parameters
    ----------
    task_id
        Show all that this task would send to its agent.
    route
        Only the tasks of this route.
    limit
        The most tasks to list.
    after
        Go on from an earlier list, whose last line gives this number.
    """
    if limit < 1:
        raise InvalidInput("--limit must be at least 1")
    tasks: list[HeldTask] = []
    following: int | None = after
    async with nats.connect() as book:
        while following is not None and len(tasks) < limit:
            most = min(limit - len(tasks), _PAGE_TASKS)
            page = await book.review(task_id, route=route, after=following, limit=most)
            tasks, following = tasks + page.tasks, page.next
    if json:
        for task in tasks:
            print_json(task)
    elif task_id:
        _print_task(tasks[0])
    else:
        _print_list(tasks)
    if following is not None:
        warn(f"{len(tasks):,} of {page.total:,} held tasks; for more, add --after {following}")


async def approve(
    task_id: Annotated[str, ID],
    /,
    *,
    agent: str | None = None,
    by: By = None,
    json: Json = False,
    nats: Nats = NATS,
) -> None:
    """Let a held task go to the proposed agent, or to another.

    routebook approve ticket-7
    routebook approve ticket-7 --agent billing

    Parameters
    ----------
    agent
        Send it here instead. The task's required skills, trust domain and pin still apply.
    """
    async with nats.connect() as book:
        _print_outcome(await book.approve(task_id, agent, by=by), json)


async def deny(
    task_id: Annotated[str, ID], /, *, by: By = None, json: Json = False, nats: Nats = NATS
) -> None:
    """End a held task with the status denied, without sending it to the proposed agent."""
    async with nats.connect() as book:
        _print_outcome(await book.deny(task_id, by=by), json)


def _print_outcome(reviewed: Reviewed, json: bool) -> None:
    if json:
        return print_json(reviewed)
    task_id, agent = reviewed.task_id, reviewed.agent
    if reviewed.outcome == "already_decided":
        done = f"sent to {agent}" if agent else "denied"
        return say(one_line(f"The task {task_id} had already been {done}."))
    say(one_line(f"Approved {task_id}: it goes to {agent}." if agent else f"Denied {task_id}."))
    return say("Its text is now a routing example.") if reviewed.taught else None


def _print_list(tasks: list[HeldTask]) -> None:
    if not tasks:
        return say("No task is held.")
    rows = (
        (
            task.task_id,
            _REASONS[task.reason],
            task.proposed_agent,
            _time_left(task),
            one_line(task.text, _TEXT_CHARS) + " (and more)" * task.is_partial,
        )
        for task in tasks
    )
    print_table(("task", "why", "proposed", "ends in", "text"), rows)
    return say("\nRead one with `routebook review ID`; then `approve ID` or `deny ID`.")


def _print_task(task: HeldTask) -> None:
    proposed = task.proposed_agent and f"{task.proposed_agent} (confidence {task.confidence:.2f})"
    content = msgspec.json.decode(task.task, type=dict[str, msgspec.Raw])
    facts = {
        "Task": f"{task.task_id}, on route {task.route}",
        "Why": _REASONS[task.reason],
        "Proposed": proposed or "no agent",
        "Next best": ", ".join(task.alternatives) or "none",
        "Ends in": _time_left(task),
    }
    for name in ("conversation", "parts", "context", "metadata"):
        if name in content:
            facts[name.capitalize()] = json_line(content[name])
    for name, fact in facts.items():
        say(f"{name:<14}{one_line(fact)}")
    say(f"\n{task.text}")


def _time_left(task: HeldTask) -> str:
    left_s = max(0, (task.ends_at - datetime.now(UTC)).total_seconds())
    for unit, size_s in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if left_s >= 2 * size_s:
            return f"{left_s / size_s:,.0f} {unit}"
    return f"{left_s:.0f} s"
