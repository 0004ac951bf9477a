"""What the commands say to the users of an access file."""

import asyncio

import pytest

import routebook
from tests.cli.running import run
from tests.support.scripted_agent import ScriptedAgent
from tests.support.system import agents_toml, write_config
from tests.support.waiting import eventually

ROLES = {"shop": "producer", "bank": "producer", "ada": "reader", "olga": "operator"}
SECRETS = {user: f"{user}-0123456789abcdef0123456789" for user in ROLES}


@pytest.fixture
async def url(start_up, tmp_path):
    (tmp_path / "access.toml").write_text(
        "".join(
            f'[users.{user}]\nrole = "{role}"\nsecret_env = "{user.upper()}_SECRET"\n'
            for user, role in ROLES.items()
        )
    )
    env = {f"{user.upper()}_SECRET": secret for user, secret in SECRETS.items()}
    async with ScriptedAgent("billing", description="Refunds") as agent:
        config = write_config(tmp_path / "routebook.toml", agents_toml({"billing": agent.url}))
        words = ("-c", config, "--access", "access.toml", "--port", "0")
        up = start_up(*words, env=env | {"HOME": str(tmp_path), "NATS_URL": ""})
        yield await asyncio.to_thread(up.ready)
        up.terminate()
        await asyncio.to_thread(up.wait)


@pytest.fixture
def run_as(url):
    return lambda user, *words: run(
        *words, "--nats", url, "--user", user, "--password", SECRETS[user]
    )


async def test_a_command_beyond_the_role_says_what_to_do(run_as):
    done = await run_as("shop", "status")
    assert done.status == 1
    assert "Sign in as a user whose role allows this" in done.err


async def test_result_asks_for_the_full_id_of_a_producers_task(run_as):
    await run_as("shop", "send", "Refunds", "--id", "t7")
    assert "give its full id, as in @PRODUCER::t7" in (await run_as("ada", "result", "t7")).err
    await run_as("bank", "send", "Refunds", "--id", "t7")
    assert "give one of @" in (await run_as("ada", "result", "t7")).err
    assert (await run_as("ada", "result", "@shop::t7")).out == "Refunds\n"


async def test_a_wait_under_the_short_id_of_a_producers_task_says_so(run_as, url, monkeypatch):
    said = []
    monkeypatch.setattr("routebook.cli.send.PATIENCE_S", 0.01)
    await run_as("shop", "send", "Refunds", "--id", "t7")
    monkeypatch.setattr("routebook.cli.send.warn", said.append)
    waiting = asyncio.create_task(run_as("ada", "result", "t7", "--wait"))
    try:
        assert "give its full id, as in @PRODUCER::t7" in (await eventually(lambda: said))[0]
    finally:
        async with routebook.connect(url, user="olga", password=SECRETS["olga"]) as book:
            await book.publish("More refunds", id="t7")
    assert (await waiting).out == "More refunds\n"
