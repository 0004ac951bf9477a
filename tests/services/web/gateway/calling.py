"""A2A calls written by hand, so that a test sees exactly what is on the wire."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager
from decimal import Decimal

import httpx
from prometheus_client.parser import text_string_to_metric_families

from routebook.broker.connection import NatsSettings, open_bus
from routebook.services.web.address import HttpSettings
from routebook.services.web.app import serve_web
from routebook.services.web.host import Host
from tests.support.waiting import eventually

CARD = "/.well-known/agent-card.json"
REFUND = "Refund my invoice payment"
BILLING = {
    "description": "Refunds and invoices",
    "skills": [{"id": "refunds", "name": "Refunds", "tags": ["money"], "examples": [REFUND]}],
}


def message(text=REFUND, **fields):
    return {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}]} | fields


def state_of(task):
    return task["status"]["state"].removeprefix("TASK_STATE_").lower()


def remark_of(task):
    return "".join(part.get("text", "") for part in task["status"]["message"]["parts"])


def answer_of(task):
    return "".join(part["text"] for artifact in task["artifacts"] for part in artifact["parts"])


def _request(method, params):
    headers = {} if "/" in method else {"A2A-Version": "1.0"}
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}, headers


class Caller(httpx.AsyncClient):
    def __init__(self, url, **options):
        super().__init__(base_url=url, timeout=60, trust_env=False, verify=False, **options)
        self.url = url

    async def rpc(self, method, headers=None, **params):
        body, version = _request(method, params)
        response = await self.post("/", json=body, headers=version | (headers or {}))
        return json.loads(response.text, parse_float=Decimal)

    async def ask(self, said=None, *, wait=True, **params):
        configuration = {"returnImmediately": not wait}
        reply = await self.rpc(
            "SendMessage", message=said or message(), configuration=configuration, **params
        )
        assert "result" in reply, reply
        return reply["result"]["task"]

    async def task(self, task_id, **params):
        return (await self.rpc("GetTask", id=task_id, **params))["result"]

    async def reaches(self, task_id, state):
        async def there():
            return state_of(task := await self.task(task_id)) == state and task

        return await eventually(there)

    async def events(self, method, **params):
        body, headers = _request(method, params)
        async with self.stream("POST", "/", json=body, headers=headers) as response:
            async for line in response.aiter_lines():
                if line.startswith("data: "):
                    yield json.loads(line[6:], parse_float=Decimal)["result"]

    async def skills(self):
        return {skill["id"]: skill for skill in (await self.get(CARD)).json()["skills"]}

    async def metrics(self):
        """Such as {"results_total completed": 1}. Label values come in the order of their names."""
        return {
            " ".join((name.removeprefix("routebook_"), *map(labels.get, sorted(labels)))): value
            for family in text_string_to_metric_families((await self.get("/metrics")).text)
            for name, labels, value, *_ in family.samples
        }


@asynccontextmanager
async def http_service(nats_url, namespace, host=None):
    """What `up --only http` runs: it shares nothing with the coordinator but NATS."""
    host = host or Host(HttpSettings())
    async with open_bus(NatsSettings(nats_url, namespace)) as bus, Caller(host.url) as caller:
        serving = asyncio.create_task(serve_web(host, bus, NatsSettings(nats_url, namespace)))
        try:
            yield caller
        finally:
            host.stop()
            await serving
