"""Runs the demo: a throw-away system, two agents, nine requests, and an audit of them."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from routebook.broker.connection import NatsSettings
from routebook.client.asynchronous import open_client
from routebook.replay.explain import Explanation
from routebook.replay.recompute import ReplayReport
from routebook.schemas.config import parse_agent
from routebook.schemas.control import Apply
from routebook.schemas.messages import Result
from routebook.schemas.rules import Matching
from routebook.services.demo.netops import AGENTS, CONNECTIVITY, PERFORMANCE
from routebook.services.local_server import local_server
from routebook.services.system import open_system

# Each request and its expected agent. Routebook is sent only the text.
REQUESTS = {
    "check connectivity": CONNECTIVITY.name,
    "DNS resolution": CONNECTIVITY.name,
    "cannot connect": CONNECTIVITY.name,
    "retransmission": PERFORMANCE.name,
    "slow connection": PERFORMANCE.name,
    "traffic mirroring": PERFORMANCE.name,
    "flow monitor": PERFORMANCE.name,
    "Fix retransmission issues for ExampleCorp": PERFORMANCE.name,
    "Book a table for two on Friday": None,
}
_ANSWER_TIMEOUT_S = 60


class DemoRequest(Struct, frozen=True):
    text: str
    expected_agent: str | None
    result: Result
    explanation: Explanation

    @property
    def is_as_expected(self) -> bool:
        status = "completed" if self.expected_agent else "unroutable"
        return (self.result.agent, self.result.status) == (self.expected_agent, status)


class DemoReport(Struct, frozen=True):
    agents: dict[str, str]  # name: URL
    requests: list[DemoRequest]
    replay: ReplayReport

    @property
    def ok(self) -> bool:
        replayed = self.replay.ok and self.replay.matched == len(self.requests)
        return replayed and all(request.is_as_expected for request in self.requests)


async def run_demo() -> DemoReport:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="routebook-demo-")))
        settings = NatsSettings(stack.enter_context(local_server(folder)).url)
        servers = [await stack.enter_async_context(agent.server()) for agent in AGENTS]
        urls = {server.name: server.url for server in servers}
        config = Apply(
            agents=tuple(parse_agent(name, {"url": url}) for name, url in urls.items()),
            matcher=Matching("none"),  # words alone, so that nothing is downloaded
            by="demo",
        )
        system = await stack.enter_async_context(open_system(settings, folder / "keys", config))
        await system.ready()
        book = await stack.enter_async_context(open_client(settings))

        results = [
            await book.ask(text, id=f"task-{number}", timeout=_ANSWER_TIMEOUT_S)
            for number, text in enumerate(REQUESTS, 1)
        ]
        while (await book.status()).open_tasks:  # a Result is logged just after a client gets it
            await asyncio.sleep(0.01)
        requests = [
            DemoRequest(text, expected_agent, result, await book.explain(result.task_id))
            for (text, expected_agent), result in zip(REQUESTS.items(), results, strict=True)
        ]
        return DemoReport(urls, requests, await book.replay())
