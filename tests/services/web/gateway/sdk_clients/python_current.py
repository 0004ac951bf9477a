"""Drives an A2A gateway with a2a-sdk 1, and prints what it saw."""

import asyncio
import json
import sys
import uuid

import httpx
from a2a import types
from a2a.client import ClientConfig, create_client


def say(text, task_id=None, **options):
    message = types.Message(
        message_id=uuid.uuid4().hex, role="ROLE_USER", parts=[{"text": text}], task_id=task_id
    )
    return types.SendMessageRequest(message=message, **options)


async def main(url):
    async with httpx.AsyncClient(timeout=60, trust_env=False) as http:
        plain = await create_client(url, ClientConfig(streaming=False, httpx_client=http))
        streaming = await create_client(url, ClientConfig(httpx_client=http))
        asked = (await anext(plain.send_message(say("Refund my invoice, ask")))).task
        events = [event async for event in streaming.send_message(say("number 12", asked.id))]
        done = await plain.get_task(types.GetTaskRequest(id=asked.id))
        request = say("Refund my invoice, slowly", configuration={"return_immediately": True})
        slow = (await anext(plain.send_message(request))).task
        canceled = await plain.cancel_task(types.CancelTaskRequest(id=slow.id))
    states = [types.TaskState.Name(task.status.state) for task in (asked, done, canceled)]
    first, answer = events[0].WhichOneof("payload"), done.artifacts[0].parts[0].text
    print(json.dumps({"states": states, "first": first, "answer": answer}))


asyncio.run(main(sys.argv[1]))
