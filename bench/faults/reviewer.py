"""A reviewer who works through the held tasks while faults strike, and repeats each request."""

import asyncio
from contextlib import suppress

import routebook

_PAUSE_S = 0.5  # so that faults also strike tasks that are held


def is_to_be_denied(task_id):
    return task_id.endswith(("3", "7"))


async def review_forever(book):
    async def decide(task_id):
        choose = book.deny if is_to_be_denied(task_id) else book.approve
        for _ in range(2):
            with suppress(routebook.Unreachable, routebook.Refused):  # its wait may have run out
                await choose(task_id, by="bench")

    while True:
        await asyncio.sleep(_PAUSE_S)
        with suppress(routebook.Unreachable):
            page = await book.review(limit=200)
            await asyncio.gather(*(decide(task.task_id) for task in page.tasks))
