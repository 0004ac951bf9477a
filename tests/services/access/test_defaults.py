"""The server that `up` starts with no access file: its owner, and clients without credentials."""

import asyncio
import json
import runpy
import stat
from functools import partial

import nats
import pytest

import routebook
from routebook.broker.bus import Denied
from routebook.broker.connection import NatsSettings, open_bus
from routebook.schemas.errors import InvalidInput
from routebook.schemas.subjects import Names
from routebook.services.access.accounts import local_accounts
from routebook.services.local_server import local_server
from tests.client import test_other_programs as programs
from tests.services.access.attempts import check_cannot_write
from tests.support.office import REFUND
from tests.support.waiting import eventually

ACCOUNTS = partial(local_accounts, Names(), access=None)


@pytest.fixture
def namespace():
    return "routebook"


@pytest.fixture
def nats_url(tmp_path, home):
    with local_server(tmp_path / "data", sync=False, accounts=ACCOUNTS) as server:
        yield server.url


def as_stranger(url):
    return NatsSettings(url, user="anonymous")


test_the_node_client_needs_no_credentials = programs.test_the_node_client


async def test_the_faststream_app_needs_no_credentials(office, nats_url):
    broker = runpy.run_path(str(programs.ROOT / "examples/faststream_app/tickets.py"))["broker"]
    async with await nats.connect(nats_url) as connection:
        answers = await connection.subscribe("tickets.answered")
        decisions = await connection.subscribe("routebook.decisions.default")
        await broker.start()
        try:
            ticket = json.dumps({"number": 7, "body": REFUND}).encode()
            await broker.connection.request("tickets.opened", ticket, timeout=30)
            assert json.loads((await answers.next_msg(timeout=30)).data)["agent"] == "billing"
            assert json.loads((await decisions.next_msg(timeout=30)).data)["task_id"] == "ticket-7"
        finally:
            await broker.stop()


async def test_a_stranger_sends_and_reads_and_nothing_more(office, nats_url):
    async with routebook.connect(nats_url, user="anonymous") as book:
        assert (await book.ask(REFUND, id="mine")).agent == "billing"
        assert (await anext(book.decisions("kept"))).task_id == "mine"
        for call in (book.status(), book.erase("mine"), book.add_route("r"), book.cancel("mine")):
            with pytest.raises(Denied):
                await call
    async with open_bus(as_stranger(nats_url)) as bus:
        for stream in ("ROUTEBOOK_TASKS", "ROUTEBOOK_LOG", "ROUTEBOOK_NOTES"):
            with pytest.raises(Denied):
                await bus.get(stream, 1)
            with pytest.raises(routebook.Refused, match="may read only"):
                await bus.api(f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": {}})
        await check_cannot_write(bus, office.book._bus)
    assert (await office.book.result("mine")).agent == "billing"


async def test_the_password_is_private_and_goes_to_no_other_server(tmp_path, home):
    heard = []

    async def other_server(reader, writer):
        writer.write(b'INFO {"auth_required": true, "max_payload": 1048576}\r\n')
        heard.append(await reader.readline())
        writer.write(b"-ERR 'Authorization Violation'\r\n")
        writer.close()

    first = local_server(tmp_path / "data", sync=False, accounts=ACCOUNTS)
    server = first.__enter__()
    [file] = (home / ".routebook/servers").iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    async with open_bus(NatsSettings(f"localhost:{server.port}")) as bus:
        await bus.api("STREAM.CREATE.MINE", {"name": "MINE"})
        first.__exit__(None, None, None)
        file.write_text(server.password)  # as `kill -9` leaves it
        async with await asyncio.start_server(other_server, "127.0.0.1", server.port):
            with pytest.raises(routebook.Unreachable):
                async with routebook.connect(server.url):
                    pass
            await eventually(lambda: any(b'"service"' in line for line in heard))
        assert not any(server.password.encode() in line for line in heard)
        with local_server(tmp_path / "data", port=server.port, sync=False, accounts=ACCOUNTS):
            await eventually(lambda: bus.reconnects)
            await bus.api("STREAM.DELETE.MINE")


async def test_streams_stay_whichever_way_clients_sign_in(tmp_path):
    for number, accounts in enumerate((None, ACCOUNTS, None, ACCOUNTS), 1):
        with local_server(tmp_path / "data", sync=False, accounts=accounts) as server:
            async with open_bus(NatsSettings(server.url)) as bus:
                if number == 1:
                    await bus.api("STREAM.CREATE.KEPT", {"name": "KEPT", "subjects": ["kept"]})
                assert await bus.publish("kept", b"") == number
    (tmp_path / "data/nats/jetstream/$G/streams/OLD").mkdir(parents=True)
    with pytest.raises(InvalidInput, match="hold streams"), local_server(tmp_path / "data"):
        pass


def test_a_service_password_that_an_editor_saved_again_is_the_same(tmp_path):
    (tmp_path / "nats").mkdir()
    (tmp_path / "nats/service.password").write_text("a-password\r\n", "utf-8-sig")
    with local_server(tmp_path, sync=False, accounts=ACCOUNTS) as server:
        assert server.password == "a-password"


def test_a_service_password_in_utf_16_is_refused(tmp_path):
    (tmp_path / "nats").mkdir()
    (tmp_path / "nats/service.password").write_text("a-password", "utf-16")
    with (
        pytest.raises(routebook.InvalidInput, match=r"service\.password is not UTF-8"),
        local_server(tmp_path, sync=False, accounts=ACCOUNTS),
    ):
        pass
