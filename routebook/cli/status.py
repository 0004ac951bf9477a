"""`routebook status`, `pause` and `resume`."""

from collections import Counter
from contextlib import aclosing

import msgspec

from routebook.broker.connection import open_bus
from routebook.broker.durability import Durability, durability_of
from routebook.cli.agents import NO_AGENTS_YET
from routebook.cli.options import NATS, Json, Nats
from routebook.cli.printing import one_line, print_json, print_table, say
from routebook.client.asynchronous import Client
from routebook.schemas.control import SystemStatus
from routebook.schemas.errors import Unreachable

_REVIEWERS_LISTED = 5


async def status(*, check: bool = False, json: Json = False, nats: Nats = NATS) -> int:
    """Show health, backlog, disk use and the durability in force.

    Parameters
    ----------
    check
        Exit with 1 if there is no coordinator, dispatcher or free space, or an agent is down.
    """
    system: SystemStatus | None = None
    async with open_bus(nats.settings) as bus, aclosing(Client(bus)) as book:
        durability = durability_of(bus.connection)
        try:
            problems = _problems(system := await book.status())
        except Unreachable as error:
            if not check or not bus.connection.is_connected:
                raise
            problems = [str(error)]
    if json:
        facts = msgspec.structs.asdict(system) if system else {}
        print_json({**facts, "durability": durability, "ok": not problems, "problems": problems})
    else:
        if system:
            _print(system, durability)
        for problem in problems:
            say(one_line(f"Problem: {problem}"))
    return 1 if check and problems else 0


async def pause(agent: str, /, *, json: Json = False, nats: Nats = NATS) -> None:
    """Send an agent no more tasks for now. Those that it has begun go on.

    Its other tasks go to an equally relevant agent, or wait for `routebook resume`.

    Parameters
    ----------
    agent
        Its name in the configuration.
    """
    async with nats.connect() as book:
        await book.pause(agent)
    print_json({"agent": agent, "paused": True}) if json else say(f"Paused {agent}.")


async def resume(agent: str, /, *, json: Json = False, nats: Nats = NATS) -> None:
    """Send a paused agent tasks again.

    Parameters
    ----------
    agent
        Its name in the configuration.
    """
    async with nats.connect() as book:
        await book.resume(agent)
    print_json({"agent": agent, "paused": False}) if json else say(f"Resumed {agent}.")


def _problems(system: SystemStatus) -> list[str]:
    problems = [
        f"{agent.name} {'is down' if agent.state == 'down' else 'has shown no card'}: "
        + (agent.problem or "see `routebook agents --check`")
        for agent in system.agents
        if agent.state in ("down", "no_card")
    ]
    if not system.dispatchers:
        problems.append("no dispatcher runs; start one with `routebook up`")
    if not system.accepting:
        problems.append("no space is left for new tasks; free disk, or raise storage.max_bytes")
    return problems


def _review_summary(system: SystemStatus) -> str:
    summary = f"{system.held_tasks:,} held"
    if system.held_tasks:
        summary += f", the oldest for {system.oldest_held_ms / 1000:,.0f} s"
    busiest = Counter(system.reviews).most_common(_REVIEWERS_LISTED)
    decided = ", ".join(f"{count:,} by {name or 'unnamed reviewers'}" for name, count in busiest)
    return f"{summary}; decided: {decided}" if decided else summary


def _print(system: SystemStatus, durability: Durability) -> None:
    from rich.filesize import decimal

    finished = ", ".join(f"{n:,} {status_name}" for status_name, n in system.finished.items() if n)
    facts = {
        "Namespace": f"{system.namespace}, revision {system.revision}",
        "Coordinator": f"{system.leader}, at log position {system.position:,}",
        "Dispatchers": system.dispatchers,
        "Matcher": system.matcher,
        "Backlog": f"{system.open_tasks:,} open, {system.unread_tasks:,} unread",
        "Review": _review_summary(system),
        "Decisions": f"{system.decisions:,}",
        "Results": finished or "none",
        "Disk": decimal(system.stored_bytes),
        "Durability": durability.summary,
    }
    for name, fact in facts.items():
        say(f"{name:<13}{one_line(fact)}")
    say()
    if not system.agents:
        say(NO_AGENTS_YET)
        return
    print_table(
        ["agent", "state", "in flight", "queued", "longest wait"],
        (
            [
                agent.name,
                agent.state,
                f"{agent.in_flight}/{agent.concurrency}",
                f"{agent.queued:,}",
                f"{agent.oldest_queued_ms / 1000:,.0f} s" if agent.queued else None,
            ]
            for agent in system.agents
        ),
    )
