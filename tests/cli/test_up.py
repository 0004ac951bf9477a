"""`routebook up`, through the real command."""

import asyncio
import json
import os
import re
import signal
import stat

import nats
import pytest

import routebook
from routebook.services.local_server import local_server
from tests.support.scripted_agent import ScriptedAgent, hang
from tests.support.system import agents_toml, run_routebook, write_config
from tests.support.waiting import eventually

MARKER = "zebra-marker"


@pytest.fixture
def config(tmp_path, netops_urls):
    return write_config(tmp_path / "routebook.toml", agents_toml(netops_urls))


async def test_a_client_with_only_nats_py_is_served(start_up, config, tmp_path):
    up = start_up("-c", config, "--port", 0)
    async with await nats.connect(await asyncio.to_thread(up.ready)) as connection:
        jetstream = connection.jetstream()
        task = json.dumps({"id": "t1", "text": f"TCP retransmission issues, {MARKER}"}).encode()
        malformed = json.dumps({"id": "bad", "text": MARKER, "trust_domian": "x"}).encode()
        for data in (malformed, task, task, b'{"id": "t2", "text": "DNS resolution fails"}'):
            await jetstream.publish("routebook.tasks", data)

        async def read(subject, count):
            subscription = await jetstream.subscribe(subject)
            messages = [json.loads((await subscription.next_msg(30)).data) for _ in range(count)]
            return {message["task_id"]: message for message in messages}

        results = await read("routebook.results.*", 3)
        decisions = await read("routebook.decisions.default", 2)
        assert (await jetstream.stream_info("ROUTEBOOK_DECISIONS")).state.messages == 2

    assert results["bad"]["status"] == "invalid"
    assert "trust_domain" in results["bad"]["error"]["message"]
    assert (results["t1"]["status"], results["t2"]["status"]) == ("completed", "completed")
    assert decisions["t1"]["selected_agent"] == results["t1"]["agent"] == "Performance_Agent"

    up.send_signal(signal.SIGINT)
    assert await asyncio.to_thread(up.wait) == 0
    assert "durability: each write is synced to disk" in up.output
    assert MARKER not in up.output
    assert all(json.loads(line)["level"] == "info" for line in re.findall(r"{.*", up.output))
    assert stat.S_IMODE((tmp_path / "routebook-data").stat().st_mode) == 0o700
    assert "Server Exiting" in (tmp_path / "routebook-data/nats/server.log").read_text()


def test_a_killed_up_starts_again_and_keeps_the_newer_revision(start_up, config, tmp_path):
    first = start_up("-c", config, "--port", 0)
    url = first.ready()
    second = start_up("--port", 0)
    assert second.wait() == 2
    assert "another `routebook up` is using" in second.output

    newer = write_config(tmp_path / "newer.toml", "[routes.default]\nmax_attempts = 7")
    assert run_routebook("apply", newer, "--nats", url).returncode == 0
    first.kill()
    first.wait()

    again = start_up("-c", config, "--port", url.rpartition(":")[2])
    assert again.ready() == url
    assert "applied before, so revision 2 stays" in again.output

    os.kill(int(re.findall(r"^\[(\d+)", server_log(tmp_path), re.M)[-1]), signal.SIGKILL)
    assert again.wait() == 3
    assert "nats-server has stopped" in again.output


def server_log(folder):
    return (folder / "routebook-data/nats/server.log").read_text()


async def test_killing_the_coordinator_under_load_loses_and_doubles_nothing(
    start_up, nats_url, namespace, tmp_path
):
    texts = [f"job {number}" for number in range(600)]
    async with ScriptedAgent("worker") as agent:
        config = write_config(tmp_path / "routebook.toml", agents_toml({"worker": agent.url}))
        joining = "--nats", nats_url, "--namespace", namespace, "--only"
        leader = start_up(*joining, "coordinator", "-c", config)
        dispatcher = start_up(*joining, "dispatcher")
        await asyncio.to_thread(leader.ready)
        standby = start_up(*joining, "coordinator", "-c", config)
        await asyncio.to_thread(standby.wait_for, "^ready: standby")
        await asyncio.to_thread(dispatcher.ready)

        async with routebook.connect(nats_url, namespace=namespace) as book:
            asking = asyncio.gather(*(book.ask(text, agent="worker") for text in texts))
            await eventually(lambda: len(agent.texts) > 50)
            leader.kill()
            assert len(agent.texts) < len(texts)
            assert [result.text for result in await asking] == texts
            assert (await book.replay()).ok
        assert sorted(agent.texts) == sorted(texts)
    async with await nats.connect(nats_url) as connection:
        stored = await connection.jetstream().stream_info(f"{namespace.upper()}_RESULTS")
        assert stored.state.messages == len(texts)


async def test_a_second_signal_does_not_wait_for_a_silent_agent(start_up, tmp_path):
    async with ScriptedAgent("silent", script=hang) as agent:
        config = write_config(tmp_path / "routebook.toml", agents_toml({"silent": agent.url}))
        up = start_up("-c", config, "--port", 0)
        async with routebook.connect(await asyncio.to_thread(up.ready)) as book:
            await book.publish("anything", agent="silent")
        await eventually(lambda: agent.texts)
        up.terminate()
        await asyncio.to_thread(up.wait_for, "^stopping")
        up.terminate()
        assert await asyncio.to_thread(up.wait) == 0
    assert "Traceback" not in up.output
    assert "Server Exiting" in server_log(tmp_path)


@pytest.mark.parametrize("how", ["terminal closed", "with its server"])
async def test_a_stop_loses_no_call_in_flight(start_up, tmp_path, how):
    may_answer = asyncio.Event()

    async def slowly(call):
        await may_answer.wait()
        return "kept"

    async with ScriptedAgent("slow", script=slowly) as agent:
        config = write_config(tmp_path / "routebook.toml", agents_toml({"slow": agent.url}))
        up = start_up("-c", config, "--port", 0)
        async with routebook.connect(await asyncio.to_thread(up.ready)) as book:
            task_id = await book.publish("anything", agent="slow")
        await eventually(lambda: agent.texts)
        if how == "terminal closed":
            up.send_signal(signal.SIGHUP)
        else:
            os.kill(int(re.findall(r"^\[(\d+)", server_log(tmp_path), re.M)[-1]), signal.SIGTERM)
            up.terminate()
        await asyncio.to_thread(up.wait_for, "^stopping")
        up.send_signal(signal.SIGHUP)
        may_answer.set()
        assert await asyncio.to_thread(up.wait) == 0
    with local_server(tmp_path / "routebook-data") as server:
        async with routebook.connect(server.url) as book:
            assert (await book.result(task_id, timeout=5)).text == "kept"


async def test_the_stop_timeout_ends_the_wait(start_up, tmp_path):
    async with ScriptedAgent("silent", script=hang) as agent:
        config = write_config(tmp_path / "routebook.toml", agents_toml({"silent": agent.url}))
        up = start_up("-c", config, "--port", 0, "--stop-timeout", "100ms")
        async with routebook.connect(await asyncio.to_thread(up.ready)) as book:
            await book.publish("anything", agent="silent")
        await eventually(lambda: agent.texts)
        up.terminate()
        assert await asyncio.to_thread(up.wait) == 0
    assert "calls unanswered" in up.output


def test_a_token_guards_the_local_server(start_up, config):
    token = {"NATS_TOKEN": "hunter2"}
    up = start_up("-c", config, "--port", 0, env=token)
    url = up.ready()
    assert run_routebook("status", "--nats", url).returncode == 3
    sent = run_routebook("send", "DNS resolution fails", "--nats", url, env=token)
    assert (sent.returncode, "canned" in sent.stdout) == (0, True)
    assert "hunter2" not in up.output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-c", "missing.toml"], "missing.toml: cannot read it"),
        (["--host", "0.0.0.0"], "set NATS_TOKEN"),
        (["--access", "missing.toml"], "missing.toml: cannot read it"),
        (["--user", "ada"], "both a user and a password"),
    ],
)
def test_wrong_use_starts_nothing(tmp_path, words, message):
    refusal = run_routebook("up", "--port", 0, *words, cwd=tmp_path)
    assert (refusal.returncode, message in refusal.stderr) == (2, True)
    assert not list(tmp_path.iterdir())


async def test_the_services_run_in_this_process(start_system, netops_urls):
    book = await start_system(agents_toml(netops_urls))
    assert (await book.ask("DNS resolution fails")).agent == "Connectivity_Troubleshooting_Agent"
