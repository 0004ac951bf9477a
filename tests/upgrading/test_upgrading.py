"""docs/upgrading.md, followed from a running 0.1.0 under load."""

import asyncio
import signal
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.support.scripted_agent import ScriptedAgent, error
from tests.support.servers import free_port
from tests.support.system import Process, agents_toml, run_routebook, write_config
from tests.support.waiting import eventually
from tests.upgrading.load import KINDS

RELEASED = Path(__file__).parents[2] / ".tools" / "routebook-0.1.0"
PYTHONS = {"old": RELEASED / ".venv" / "bin" / "python", "new": sys.executable}

pytestmark = pytest.mark.skipif(
    not (RELEASED / "installed").exists(),
    reason="0.1.0 is not installed; scripts/install-released does that from the git history",
)


class Site:
    """Processes of either version in one folder, and the agent that they share."""

    def __init__(self, folder, stack, agent):
        self.folder, self.stack, self.agent, self.env = folder, stack, agent, {}
        self.loads, self.runs, self._throttled = [], Counter(), set()
        self._started = 0
        agent.script = self._answer
        write_config(folder / "routebook.toml", agents_toml({"echo": agent.url}))

    async def _answer(self, call):
        if "throttled" in call.text and call.text not in self._throttled:
            self._throttled.add(call.text)
            return error(-32000, status=429, **{"Retry-After": "1"})
        self.runs[call.text] += 1
        if "polled" in call.text:
            asyncio.get_running_loop().call_later(0.1, call.task, "completed", call.text)
            return call.task("working")
        await asyncio.sleep(0.2 if "slow" in call.text else 0)
        return call.text

    def start(self, version, *words):
        self._started += 1
        log = self.folder / f"{self._started}-{version}.log"
        process = Process([PYTHONS[version], *words], log, self.env, self.folder)
        return self.stack.enter_context(process)

    async def up(self, version, *words):
        process = self.start(version, "-m", "routebook", "up", *words)
        await asyncio.to_thread(process.ready)
        return process

    def load(self, version):
        self.loads.append(self.start(version, Path(__file__).with_name("load.py"), version))

    async def tasks_flow(self):
        """Wait until each client has had one more Result of every kind."""

        def counts():
            return [load.output.count(f"-{kind}-") for load in self.loads for kind in KINDS]

        before = counts()  # an id is twice in its line
        await eventually(lambda: all(n >= was + 2 for n, was in zip(counts(), before, strict=True)))

    async def assert_every_task_ran_once(self):
        (self.folder / "stop").touch()
        outcomes = []
        for load in self.loads:
            assert await asyncio.to_thread(load.wait, 30) == 0, load.output
            outcomes += [line.split() for line in load.output.splitlines() if "-" in line[:4]]
        assert [each for each in outcomes if each[1:] != ["completed", each[0]]] == []
        assert {self.runs[task_id] for task_id, *_ in outcomes} == {1}
        checks = [
            asyncio.to_thread(run_routebook, command, env=self.env, cwd=self.folder)
            for command in ("verify", "replay")
        ]
        for done in await asyncio.gather(*checks):
            assert done.returncode == 0, done.stdout + done.stderr


async def stop(process):
    process.terminate()
    assert await asyncio.to_thread(process.wait, 30) == 0, process.output


@pytest.fixture
async def site(tmp_path):
    async with ScriptedAgent("echo") as agent:
        with ExitStack() as stack:
            yield Site(tmp_path, stack, agent)


async def test_on_one_machine(site):
    port = free_port()
    site.env, options = {}, ("-c", "routebook.toml", "--port", port)
    old = await site.up("old", *options)
    site.env = clients = {"NATS_URL": f"nats://127.0.0.1:{port}"}
    site.load("old")
    await site.tasks_flow()
    await stop(old)
    site.env = {}
    new = await site.up("new", *options)
    site.env = clients
    site.load("new")
    await site.tasks_flow()
    await site.assert_every_task_ran_once()
    await stop(new)


async def test_rolling(site, nats_url, namespace):
    site.env = {"NATS_URL": nats_url, "ROUTEBOOK_NAMESPACE": namespace}
    coordinator = "--only", "coordinator", "-c", "routebook.toml"
    web = f"127.0.0.1:{free_port()}"

    async def ask_over_http(text):
        async with httpx.AsyncClient(base_url=f"http://{web}", trust_env=False, timeout=30) as http:
            answer = await http.post("/api/tasks", json={"text": text, "agent": "echo"})
            assert answer.json()["text"] == text
            for path in ("/", "/healthz", "/metrics", "/.well-known/agent-card.json"):
                assert (await http.get(path)).status_code == 200, path

    leader, old_dispatcher = await asyncio.gather(
        site.up("old", *coordinator), site.up("old", "--only", "dispatcher")
    )
    site.load("old")
    site.load("new")
    standby, *_ = await asyncio.gather(site.up("old", *coordinator), site.tasks_flow())

    await asyncio.gather(
        site.up("new", "--only", "dispatcher"), site.up("new", "--only", "http", "--http", web)
    )
    await site.tasks_flow()
    await stop(old_dispatcher)
    await site.tasks_flow()
    await ask_over_http("under an old leader")

    await site.up("new", *coordinator)
    await site.tasks_flow()
    # The page stops old standbys first. This one is forgotten, and frozen so that it cannot lead.
    standby.send_signal(signal.SIGSTOP)
    await stop(leader)
    await site.tasks_flow()
    standby.send_signal(signal.SIGCONT)
    assert await asyncio.to_thread(standby.wait, 30) == 1
    assert "Traceback" not in standby.output
    assert "written by a newer Routebook" in standby.output
    await site.tasks_flow()
    await ask_over_http("under a new leader")
    await site.assert_every_task_ran_once()
