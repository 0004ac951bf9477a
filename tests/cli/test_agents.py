"""`routebook init` and `routebook agents --check`, as a newcomer meets them."""

import asyncio
import json

import pytest
from aiohttp import web

from routebook import AgentServer
from routebook.client.configs import read_config
from tests.cli.running import run
from tests.support.servers import free_port
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


async def test_init_writes_a_file_that_loads(start_agent, folder):
    agents = [await start_agent(skills=["dns"]) for _ in range(3)]
    agents[0].name = agents[1].name = "DNS Agent (v2)"
    agents[2].name, agents[2].description = "", 'x\n[agents.evil]\nurl = "http://evil"\x1b[2J'
    urls = [agent.url for agent in agents]
    done = await run("init", urls[0].removeprefix("http://"), *urls[1:], urls[1] + "/")
    loaded = {agent.name: agent.url for agent in read_config("routebook.toml").agents}
    names = ["dns-agent-v2", "dns-agent-v2-2", f"127-0-0-1-{agents[2].port}"]
    assert (done.status, list(loaded)) == (0, names)
    assert [url.rstrip("/") for url in loaded.values()] == urls
    assert done.out == (folder / "routebook.toml").read_text()
    assert "routebook up -c routebook.toml" in done.err


async def test_init_replaces_a_file_only_when_told_to(start_agent, folder):
    agent = await start_agent()
    (file := folder / "routebook.toml").write_text("# mine")
    refused = await run("init", agent.url)
    assert (refused.status, file.read_text()) == (2, "# mine")
    forced = await run("init", agent.url, "--force", "--json")
    assert forced.rows == [{"file": "routebook.toml", "agents": {"agent": agent.url}}]


async def test_init_waits_for_an_agent_that_is_still_starting(monkeypatch):
    said, port = [], free_port()
    monkeypatch.setattr("routebook.cli.init.warn", said.append)
    starting = asyncio.create_task(run("init", f"127.0.0.1:{port}"))
    await eventually(lambda: said)
    async with AgentServer(str.upper, name="loud", description="Shouts", port=port):
        assert (await starting).status == 0
    assert said[0] == f"Waiting up to 5 s for http://127.0.0.1:{port}..."
    assert [agent.name for agent in read_config("routebook.toml").agents] == ["loud"]


async def test_init_writes_nothing_unless_every_agent_answers(start_agent, folder, monkeypatch):
    monkeypatch.setattr("routebook.cli.init.PATIENCE_S", 0.3)
    agent = await start_agent()
    done = await run("init", agent.url, f"127.0.0.1:{free_port()}")
    assert (done.status, list(folder.iterdir())) == (1, [])
    assert "nothing is listening" in done.err
    leaky = await run("init", agent.url.replace("//", "//me:hunter2@"))
    assert leaky.status == 2
    assert "hunter2" not in leaky.err


async def test_check_says_what_is_wrong_with_each_agent(start_agent, folder):
    names = ["fine", "liar", "locked", "lost", "unset", "filed"]
    agents = {name: await start_agent(skills=["dns"], version="0.3") for name in names}
    agents["liar"].card_changes = {"protocolVersion": "1.0", "url": "http://0.0.0.0:1/"}
    agents["locked"].guard = lambda r: web.Response(status=401) if r.method == "POST" else None
    agents["lost"].card_changes = {"url": "/wrong"}
    agents["lost"].path = "/right"
    (folder / "card.json").write_text(json.dumps({"name": "filed"}))
    extra = {"unset": 'token_env = "NO_SUCH_TOKEN"', "filed": 'card = "card.json"'}
    urls = {name: agent.url for name, agent in agents.items()}
    urls["down"] = f"http://127.0.0.1:{free_port()}"
    tables = [f'[agents.{n}]\nurl = "{url}"\n{extra.get(n, "")}' for n, url in urls.items()]
    (folder / "routebook.toml").write_text("\n".join(tables))

    done = await run("agents", "--check", "-c", "routebook.toml", "--json")
    rows = {row["name"]: row for row in done.rows}
    assert done.status == 1
    assert [name for name, row in rows.items() if row["ok"]] == ["fine", "liar", "filed"]
    assert rows["fine"]["notes"] == []
    assert "0.0.0.0" in rows["liar"]["notes"][0]
    assert "it speaks A2A 0.3" in rows["liar"]["notes"][1]
    assert "no description or skills" in rows["filed"]["notes"][0]
    assert "set token_env" in rows["locked"]["problem"]
    assert "HTTP 404" in rows["lost"]["problem"]
    assert "NO_SUCH_TOKEN is not set" in rows["unset"]["problem"]
    assert "start the agent" in rows["down"]["problem"]
    assert not any(agent.sends for agent in agents.values())

    words = await run("agents", "--check", "-c", "routebook.toml")
    assert words.out.startswith("ok      fine: A2A 0.3 over JSON-RPC, 1 skill\n")


async def test_check_without_a_server_points_to_the_file():
    done = await run("agents", "--check", "--nats", f"nats://127.0.0.1:{free_port()}")
    assert done.status == 3
    assert "-c routebook.toml" in done.err
