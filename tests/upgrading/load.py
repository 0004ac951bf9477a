"""Sends tasks until the file `stop` exists, and prints each outcome. Either version can run it."""

import asyncio
import itertools
import sys
from pathlib import Path

import routebook

KINDS = ("plain", "slow", "polled", "throttled")


async def main(name):
    async def send(book, kind):
        for number in itertools.takewhile(lambda _: not Path("stop").exists(), itertools.count()):
            task_id = f"{name}-{kind}-{number}"
            conversation = name if kind == "plain" else None
            result = await book.ask(task_id, id=task_id, agent="echo", conversation=conversation)
            print(task_id, result.status, result.text, flush=True)
            await asyncio.sleep(0.1)

    async with routebook.connect() as book:
        await asyncio.gather(*(send(book, kind) for kind in KINDS))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
