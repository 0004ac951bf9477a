"""`routebook watch`."""

from contextlib import aclosing
from datetime import datetime
from typing import Literal

from cyclopts.types import PositiveInt

from routebook.cli.answers import result_line
from routebook.cli.options import NATS, Json, Nats, Since
from routebook.cli.printing import one_line, print_json, say
from routebook.schemas.errors import InvalidInput
from routebook.schemas.messages import Decision, Result


async def watch(
    stream: Literal["decisions", "results"],
    /,
    *,
    since: Since = None,
    route: str | None = None,
    durable: str | None = None,
    count: PositiveInt | None = None,
    json: Json = False,
    nats: Nats = NATS,
) -> None:
    """Print the stored Decisions or Results, and then each new one as it comes.

    routebook watch decisions --since now
    routebook watch results --durable archive --json >> results.jsonl

    Parameters
    ----------
    stream
        What to follow.
    route
        Only the Decisions of this route.
    durable
        A name under which NATS keeps the place, to go on from there next time.
    count
        Stop after this many.
    """
    if route and stream == "results":
        raise InvalidInput("--route selects decisions; leave it out to watch results")
    async with nats.connect() as book:
        feed = (
            book.results(durable, since=since, count=count)
            if stream == "results"
            else book.decisions(durable, route=route, since=since, count=count)
        )
        async with aclosing(feed):
            async for message in feed:
                print_json(message) if json else say(_line(message))


def _line(message: Decision | Result) -> str:
    if isinstance(message, Result):
        return f"{_clock(message.finished_at)}  {result_line(message)}"
    agent = one_line(message.selected_agent or "no agent")
    how = f"{message.method}, confidence {message.confidence:.2f}, route {message.route}"
    return f"{_clock(message.time)}  {one_line(message.full_id)}  → {agent}  ({one_line(how)})"


def _clock(time: datetime | None) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}" if time else "-"
