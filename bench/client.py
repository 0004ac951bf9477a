"""Drives Routebook for `bench.tasks`: client.py WORKLOAD NATS_URL."""

import json
import sys
from pathlib import Path

import uvloop

import routebook
from bench.load import obey
from routebook.broker.connection import NatsSettings, open_bus


async def main(workload, url):
    async with routebook.connect(url) as book, open_bus(NatsSettings(url)) as bus:
        asked = 0

        async def route(text):
            nonlocal asked
            asked += 1
            result = await book.ask(text)
            assert result.status == "completed", result

        async def await_decisions():
            while await bus.last_sequence(bus.names.decision_stream) < asked:
                pass

        await obey(route, json.loads(Path(workload).read_bytes())["texts"], await_decisions)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
