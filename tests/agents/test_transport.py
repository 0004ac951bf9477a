"""Whether a request has left, and how it gets to the agent."""

import asyncio
import os
import select
import socket
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from routebook.agents import session, transport
from routebook.agents.errors import AmbiguousError, NotSent, Unreached
from routebook.schemas.agents import Access
from tests.agents.calling import card_at, send
from tests.support.certificates import Authority
from tests.support.scripted_agent import replying
from tests.support.servers import free_port


async def test_a_withheld_call_sends_no_byte(client_for, start_agent):
    agent = await start_agent()
    client = client_for(agent.url)
    with pytest.raises(NotSent):
        await send(client, may_send=lambda: False)
    await send(client)
    assert len(agent.requests) == 1


async def test_a_call_counts_as_sent_if_aiohttp_skips_our_hook(
    client_for, start_agent, monkeypatch
):
    unhooked = aiohttp.BytesPayload.write_with_length
    monkeypatch.setattr(transport._Body, "write_with_length", unhooked)
    agent, announced = await start_agent(replying(lambda call: call.hang_up())), []
    with pytest.raises(AmbiguousError):
        await send(client_for(agent.url), may_send=lambda: announced.append(1) or True)
    assert (len(agent.sends), announced) == (1, [1])


async def test_a_connection_that_closed_before_the_call_is_replaced(
    client_for, start_agent, monkeypatch
):
    """This pins aiohttp's undocumented `writer.transport`."""
    connect, closed = session._Connector.connect, []

    async def connect_and_close_once(self, *args, **kwargs):
        connection = await connect(self, *args, **kwargs)
        if not closed:
            closed.append(connection.transport.close())
        return connection

    monkeypatch.setattr(session._Connector, "connect", connect_and_close_once)
    agent = await start_agent()
    assert ((await send(client_for(agent.url))).text, len(agent.sends)) == ("ping", 1)


@pytest.mark.skipif(not hasattr(select, "POLLRDHUP"), reason="only Linux reports this")
async def test_a_connection_is_replaced_whose_close_the_event_loop_has_not_read_yet(
    client_for, start_agent, monkeypatch
):
    agent = await start_agent()
    await send(client := client_for(agent.url))
    write, kept_alive = transport._Body.write_with_length, [agent.requests[0].transport]

    async def close_and_write(*arguments):
        if kept_alive:
            agents_end = kept_alive.pop()
            with socket.socket(fileno=os.dup(agents_end.get_extra_info("socket").fileno())) as end:
                end.shutdown(socket.SHUT_RDWR)
        await write(*arguments)

    monkeypatch.setattr(transport._Body, "write_with_length", close_and_write)
    assert ((await send(client)).text, len(agent.sends)) == ("ping", 2)


@pytest.mark.parametrize("body_is_late", [False, True])
async def test_a_connection_is_not_reused_after_a_server_error(start_agent, body_is_late):
    """This pins aiohttp's undocumented `ClientResponse.start` and `force_close`."""
    peers, headers_read = set(), asyncio.Event()

    async def body():
        yield b"Internal "
        await headers_read.wait()
        yield b"error"

    def crash(request):
        peers.add(request.transport)
        return web.Response(status=500, body=body() if body_is_late else b"Internal error")

    (agent := await start_agent()).guard = crash
    async with session.open_session() as http:
        for _ in range(2):
            async with http.post(agent.url) as response:
                headers_read.set()
                assert await response.read() == b"Internal error"
    assert len(peers) == 2


@pytest.fixture
async def proxy(monkeypatch):
    """A forward proxy to this machine's ports. Loopback is proxied too, for these tests."""
    asked = []

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        method, target, _ = head.decode().split(" ", 2)
        asked.append(method)
        port = URL(target if "://" in target else f"//{target}").port
        answers, agent = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n") if method == "CONNECT" else agent.write(head)
        await asyncio.gather(pipe(reader, agent), pipe(answers, writer))

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    monkeypatch.setattr(session, "is_loopback", lambda host: False)
    for scheme in ("http", "https"):
        monkeypatch.setenv(f"{scheme}_proxy", f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
    monkeypatch.setenv("no_proxy", "")
    yield asked
    server.close()


@pytest.mark.parametrize("secure", [False, True])
async def test_cards_and_calls_use_the_proxy(client_for, start_agent, proxy, tmp_path, secure):
    authority = Authority(tmp_path)
    agent = await start_agent(tls=authority.server() if secure else None)
    access = Access(ca_file=authority.file if secure else None)
    await card_at(agent.url, access)
    assert (await send(client_for(agent.url, access=access))).text == "ping"
    assert proxy == (["CONNECT", "CONNECT"] if secure else ["GET", "POST"])


async def test_no_proxy_is_obeyed(client_for, start_agent, proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    await send(client_for((await start_agent()).url))
    assert proxy == []


@pytest.mark.usefixtures("proxy")
async def test_a_dead_proxy_is_named_without_its_password(client_for, start_agent, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://me:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(Unreached, match=r"through the proxy http://127\.0\.0\.1"):
        await send(client_for((await start_agent()).url))
