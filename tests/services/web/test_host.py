import asyncio
from contextlib import closing

import pytest

from routebook.agents.http_server import BODY_BYTES
from routebook.broker.connection import NatsSettings
from routebook.schemas.errors import InvalidInput
from routebook.services.local_server import local_server
from routebook.services.system import open_system
from routebook.services.web.address import HOSTS_VARIABLE, TOKEN_VARIABLE, HttpSettings
from routebook.services.web.host import Host
from tests.services.web.gateway.calling import CARD, http_service, message, state_of
from tests.support.waiting import eventually

TOKEN = "a long random string"


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("8080", ("127.0.0.1", 8080)),
        (":8080", ("127.0.0.1", 8080)),
        ("http://LocalHost:80/", ("localhost", 80)),
        ("[::1]:0", ("::1", 0)),
    ],
)
def test_addresses_as_people_type_them(address, expected):
    settings = HttpSettings.read(address)
    assert (settings.host, settings.port) == expected


@pytest.mark.parametrize("address", ["", "localhost", "a:b", "a:99999", "a:1/path", "::1:80"])
def test_a_bad_address_is_explained(address):
    with pytest.raises(InvalidInput, match="use HOST:PORT"):
        HttpSettings.read(address)


def test_beyond_loopback_it_needs_a_token(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, " \n")
    with pytest.raises(InvalidInput, match=TOKEN_VARIABLE):
        Host(HttpSettings.read("0.0.0.0:0"))


def test_a_busy_port_is_explained():
    with closing(Host(HttpSettings())) as first, pytest.raises(InvalidInput, match="is in use"):
        Host(HttpSettings.read(first.url))


async def test_the_token_guards_all_but_health(book, nats_url, namespace, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, f"{TOKEN}\n")
    async with http_service(nats_url, namespace, Host(HttpSettings.read("0"))) as web:
        assert (await web.get("/healthz")).status_code == 200
        for wrong in (b"", b"Bearer", b"Bearer wrong", b"Basic !", b"Basic \xff", TOKEN.encode()):
            for method, path in (("GET", "/"), ("POST", "/"), ("GET", "/metrics"), ("GET", CARD)):
                refusal = await web.request(method, path, headers={"Authorization": wrong})
                assert refusal.status_code == 401
        assert refusal.headers["WWW-Authenticate"].startswith("Bearer")
        in_browser = await web.get("/", headers={"Accept": "text/html"})
        assert in_browser.headers["WWW-Authenticate"].startswith("Basic")
        assert (await web.get("/metrics", auth=("anyone", TOKEN))).status_code == 200

        web.headers["Authorization"] = f"bearer {TOKEN}"
        card = (await web.get(CARD)).json()
        assert card["securityRequirements"] and card["security"] == [{"token": []}]
        assert state_of(await web.ask()) == "completed"


async def test_other_host_names_are_refused_unless_listed(nats_url, namespace, monkeypatch):
    monkeypatch.setenv(HOSTS_VARIABLE, "Book.test, proxy.test:443")
    async with http_service(nats_url, namespace, Host(HttpSettings.read("0"))) as web:

        async def is_refused(host):
            return (await web.get("/healthz", headers={"Host": host})).status_code == 400

        for host in ("localhost", "127.0.0.1:9", "[::1]:9", "book.test:8080", "PROXY.test"):
            assert not await is_refused(host)
        for host in ("other.test", "localhost.other.test", "other.test@localhost", "[", ""):
            assert await is_refused(host)


async def test_pages_of_other_sites_cannot_post(web, agent):
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message()}}
    for headers in (
        {"Origin": "http://other.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Origin": web.url},
    ):
        reply = await web.post("/", json=body, headers=headers | {"A2A-Version": "1.0"})
        assert reply.status_code == 403
    assert not agent.sends
    assert "result" in await web.rpc("SendMessage", {"Origin": web.url}, message=message())


async def test_large_requests_are_refused_with_or_without_a_length(web):
    async def chunks():
        for _ in range(3):
            yield b" " * (BODY_BYTES // 2)

    assert (await web.post("/", content=b" " * (BODY_BYTES + 1))).status_code == 413
    assert (await web.post("/", content=chunks())).status_code == 413


async def test_health_follows_the_leader_and_nats(tmp_path):
    with local_server(tmp_path, sync=False) as server:
        async with http_service(server.url, "routebook") as web:

            async def health():
                response = await web.get("/healthz")
                return response.status_code, response.json()["nats"], response.json()["leader"]

            async def nats_is_gone():
                return await health() == (503, False, False)

            assert await health() == (503, True, False)
            assert (await web.get(CARD)).status_code == 503
            async with open_system(NatsSettings(server.url), tmp_path / "keys") as system:
                await system.ready()
                assert await health() == (200, True, True)
            assert await health() == (503, True, False)
            server.process.kill()
            await eventually(nats_is_gone)
            metrics, reply = await asyncio.gather(
                web.metrics(), web.rpc("SendMessage", message=message())
            )
            assert metrics["log_readable"] == metrics["leader_up"] == 0
            assert "NATS" in reply["error"]["message"]
