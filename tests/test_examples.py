"""Each example, run by its README's commands on free ports, prints what its README shows."""

import asyncio
import re
import sys
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import TestServer as HttpService

from tests.support.scripted_agent import ScriptedAgent
from tests.support.system import Process, agents_toml

EXAMPLES = Path(__file__).parents[1] / "examples"
LOCAL_URL = re.compile(r"http://127\.0\.0\.1:\d+")


def configuration(example, urls):
    urls = iter(urls)
    toml = (EXAMPLES / example / "routebook.toml").read_text()
    return LOCAL_URL.sub(lambda _: next(urls), toml)


def shown(example):
    readme = (EXAMPLES / example / "README.md").read_text()
    return re.search(r"\n\n```\n(.*?)\n```", readme, re.DOTALL)[1].splitlines()


def script(path, tmp_path, nats_url, namespace, *words):
    env = {"NATS_URL": nats_url, "ROUTEBOOK_NAMESPACE": namespace}
    log = tmp_path / f"{Path(path).stem}.log"
    return Process([sys.executable, EXAMPLES / path, *words], log, env)


async def printed(process):
    with process:
        assert await asyncio.to_thread(process.wait, 100) == 0, process.output
    return process.output.splitlines()


async def test_netops(start_system, netops_urls, tmp_path, nats_url, namespace):
    await start_system(configuration("netops", netops_urls.values()))
    lines = await printed(script("netops/ask.py", tmp_path, nats_url, namespace))
    assert lines[:7] == shown("netops")
    assert "- Capture: s3://examplecorp-pcaps/image-app/mirror-0001.pcap" in lines
    assert lines[-1] == "Recomputed 7 decisions; 7 matched."


async def test_support_desk(start_system, tmp_path, nats_url, namespace):
    here = tmp_path, nats_url, namespace
    with script("support_desk/agents.py", *here, 0) as agents:
        await asyncio.to_thread(agents.wait_for, r"general\n")
        await start_system(configuration("support_desk", LOCAL_URL.findall(agents.output)))
        with script("support_desk/strategy.py", *here) as strategy:
            await asyncio.to_thread(strategy.wait_for, "^ready")
            lines = await printed(script("support_desk/tickets.py", *here))
    assert lines[::2] == shown("support_desk")
    assert "ANTHROPIC_API_KEY" in lines[7] and "overdue invoice" in lines[9]


async def test_the_strategy_in_the_manual(start_system, tmp_path, nats_url, namespace):
    page = (EXAMPLES.parent / "docs/strategies.md").read_text()
    program, route = (re.search(f"(?s)```{kind}\n(.*?)```", page)[1] for kind in ("python", "toml"))
    (tmp_path / "manual.py").write_text(program)
    async with ScriptedAgent("either", skills=["accounts"]) as agent:
        book = await start_system(route)
        await book.add_agent("billing", agent.url)
        await book.add_agent("technical", agent.url, cost_class="low")
        with script(tmp_path / "manual.py", tmp_path, nats_url, namespace) as strategy:
            await asyncio.to_thread(strategy.wait_for, "^ready")
            ask = partial(book.ask, "Locked out", route="customers", required_skills=["accounts"])
            assert (await ask()).agent == "technical"
            assert (await ask(context={"overdue": True})).agent == "billing"


async def test_wrappers(start_system, tmp_path, nats_url, namespace):
    async def track(request):
        if "lost" in request.query["q"]:
            raise web.HTTPNotFound
        return web.json_response({"days": 2})

    app, here = web.Application(), (tmp_path, nats_url, namespace)
    app.router.add_get("/parcels", track)
    async with HttpService(app) as service:
        with (
            script("wrappers/http_service.py", *here, service.make_url(""), 0) as parcels,
            script("wrappers/mcp_tool.py", *here, 0) as handbook,
        ):
            lines = [
                await asyncio.to_thread(agent.wait_for, r"^(\w+) is at (\S+)$")
                for agent in (parcels, handbook)
            ]
            book = await start_system(agents_toml(dict(line.groups() for line in lines)))
            found = await book.ask("When will my parcel arrive?")
            assert (found.agent, found.artifacts[0]["parts"][1]) == (
                "parcels",
                {"data": {"days": 2}},
            )
            assert (await book.ask("Track my lost parcel")).status == "failed"
            assert [(await book.ask("How many days of holiday do I have?")).text] == shown(
                "wrappers"
            )
            failed = await book.ask("What are the working hours?")
            assert failed.status == "failed" and "has no answer" in failed.text
