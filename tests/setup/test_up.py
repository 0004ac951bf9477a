"""`routebook up`, through the real command."""

import asyncio
import json
import os
import re
import signal
import stat

import nats
import pytest

from tests.support.system import agents_toml, run_routebook, write_config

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
