"""A FastStream app that turns support tickets into tasks, and Results into replies.

Run it with `python tickets.py` beside `routebook up`. A request to `tickets.opened` such as
{"number": 7, "body": "I was charged twice"} is answered with the task's id, and the agent's
answer follows on `tickets.answered`. It needs only NATS, and imports nothing from Routebook.
"""

import asyncio
import os

from faststream import AckPolicy, FastStream
from faststream.nats import JStream, NatsBroker, PullSub
from pydantic import BaseModel, JsonValue

NAMESPACE = os.environ.get("ROUTEBOOK_NAMESPACE", "routebook")
TASKS = f"{NAMESPACE.upper()}_TASKS"
# Without declare=False, FastStream would overwrite the stream's settings.
RESULTS = JStream(f"{NAMESPACE.upper()}_RESULTS", declare=False)

broker = NatsBroker(os.environ.get("NATS_URL", "nats://127.0.0.1:4222"))
app = FastStream(broker)


class Ticket(BaseModel):
    number: int
    body: str


class Result(BaseModel):
    """The fields that this app reads. It ignores the others."""

    task_id: str
    status: str
    agent: str | None = None
    text: str = ""
    body_ref: JsonValue = None  # where a Result over 1 MiB is, in place of its text


@broker.subscriber("tickets.opened", queue="tickets")
async def open_ticket(ticket: Ticket) -> str:
    # An id made from the ticket means that a ticket sent twice runs once.
    task = {"id": f"ticket-{ticket.number}", "text": ticket.body}
    await broker.publish(task, f"{NAMESPACE}.tasks", stream=TASKS)  # waits until it is stored
    return task["id"]


@broker.subscriber(
    f"{NAMESPACE}.results.*",
    stream=RESULTS,
    durable="tickets",
    pull_sub=PullSub(),
    ack_policy=AckPolicy.NACK_ON_ERROR,  # the default drops a Result if this function raises
    no_reply=True,
)
async def answer_ticket(result: Result) -> None:
    if result.task_id.startswith("ticket-") and result.status != "erased":
        await broker.publish(result, "tickets.answered")


if __name__ == "__main__":
    asyncio.run(app.run())
