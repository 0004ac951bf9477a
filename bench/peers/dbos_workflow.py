"""The same job as a DBOS workflow: dbos_workflow.py WORKLOAD DATABASE_URL AGENT_URL [WEIGHTS].

It has no queue in front, and calls the agent with bare aiohttp. Its decision is a constant or,
given the model's weights, semantic-router's, made in a thread so that it can use another core.
"""

import asyncio
import json
import secrets
import sys
from pathlib import Path

import aiohttp
import uvloop
from dbos import DBOS

from bench.load import obey


def router_for(cards, weights):
    from bench.peers.semantic import make_router

    return make_router(cards, weights)[0]


async def main(workload_file, database_url, agent_url, weights=None):
    workload = json.loads(Path(workload_file).read_bytes())
    router = weights and router_for(workload["cards"], weights)

    @DBOS.step()
    async def choose(text):
        return (await asyncio.to_thread(router, text)).name if router else "the only agent"

    @DBOS.step()
    async def call_agent(text):
        message = {
            "role": "user",
            "messageId": secrets.token_hex(16),
            "parts": [{"kind": "text", "text": text}],
        }
        body = {"jsonrpc": "2.0", "id": 0, "method": "message/send", "params": {"message": message}}
        async with session.post(agent_url, json=body) as reply:
            return json.loads(await reply.read())["result"]

    @DBOS.workflow()
    async def handle(text):
        await choose(text)
        return await call_agent(text)

    async def route(text):
        task = await handle(text)
        assert task["status"]["state"] == "completed", task

    quiet = {"log_level": "ERROR", "run_admin_server": False, "enable_otlp": False}
    DBOS(config={"name": "bench", "system_database_url": database_url, **quiet})
    DBOS.launch()
    async with aiohttp.ClientSession() as session:
        await obey(route, workload["texts"])
    DBOS.destroy()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
