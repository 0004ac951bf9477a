"""Drives an A2A gateway with a2a-sdk 0.3, and prints what it saw."""

import asyncio
import json
import sys

import httpx
from a2a.client import ClientConfig, ClientFactory, create_text_message_object
from a2a.types import TaskIdParams, TaskQueryParams


def say(text, task_id=None):
    return create_text_message_object(content=text).model_copy(update={"task_id": task_id})


async def main(url):
    async with httpx.AsyncClient(timeout=60, trust_env=False) as http:

        async def send(message, **options):
            client = await ClientFactory.connect(url, ClientConfig(httpx_client=http, **options))
            return client, [event async for event in client.send_message(message)]

        client, ((asked, _),) = await send(say("Refund my invoice, ask"), streaming=False)
        _, events = await send(say("number 12", asked.id))
        done = await client.get_task(TaskQueryParams(id=asked.id))
        _, ((slow, _),) = await send(
            say("Refund my invoice, slowly"), streaming=False, polling=True
        )
        canceled = await client.cancel_task(TaskIdParams(id=slow.id))
    states = [f"TASK_STATE_{task.status.state.name.upper()}" for task in (asked, done, canceled)]
    first, answer = (events[0][1] or events[0][0]).kind, done.artifacts[0].parts[0].root.text
    print(json.dumps({"states": states, "first": first, "answer": answer}))


asyncio.run(main(sys.argv[1]))
