"""Secrets go with every request to the configured origin, and nowhere else."""

import asyncio
import base64
import socket
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from aiohttp import web

from routebook.agents.errors import CardProblem
from routebook.schemas.agents import Access, Endpoint, OAuth
from tests.services.dispatcher.desk import endpoint_of
from tests.support.certificates import Authority
from tests.support.scripted_agent import error, replying

SECRET = "s3cr3t-value"


def demand(agent, header, accepted):
    def guard(request):
        return None if request.headers.get(header) in accepted else web.Response(status=401)

    agent.guard = guard


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    (path := tmp_path / "key").write_text(f"\N{BYTE ORDER MARK}{SECRET}\r\n")
    return path


@pytest.mark.parametrize("kind", ["token_env", "token_file", "headers_env", "headers_file"])
async def test_a_secret_goes_with_the_card_request_and_the_call(desk, start_agent, key_file, kind):
    agent, source = await start_agent(), "KEY" if kind.endswith("env") else str(key_file)
    if kind.startswith("token"):
        demand(agent, "Authorization", [f"Bearer {SECRET}"])
    else:
        demand(agent, "X-Key", [SECRET])
        source = (("X-Key", source),)
    result = await desk.ask(await endpoint_of(agent.url, Access(**{kind: source})))
    assert (result.status, len(agent.requests)) == ("completed", 2)


@pytest.mark.parametrize("scheme", ["Bearer ", "bearer ", "BEARER  "])
async def test_a_token_may_be_saved_with_its_scheme(desk, start_agent, key_file, scheme):
    key_file.write_text(scheme + SECRET)
    demand(agent := await start_agent(), "Authorization", [f"Bearer {SECRET}"])
    result = await desk.ask(Endpoint(agent.url, Access(token_file=str(key_file))))
    assert result.status == "completed"


@pytest.mark.parametrize("setting", ["token_file", "ca_file", "client_cert", "client_key"])
async def test_a_file_in_utf_16_is_named_with_the_fix(desk, start_agent, tmp_path, setting):
    pem = Path(Authority(tmp_path).issue("client"))
    (file := tmp_path / "saved").write_text(pem.read_text(), "utf-16")
    access = Access(**{"client_cert": str(pem), setting: str(file)})
    url = (await start_agent()).url.replace("http:", "https:")
    result = await desk.ask(Endpoint(url, access))
    assert (result.status, result.error.code) == ("undeliverable", "credentials")
    assert str(file) in result.error.message
    assert "UTF-8" in result.error.message


async def test_a_rotated_secret_is_read_after_a_401(desk, start_agent, key_file):
    agent = await start_agent()
    endpoint = await endpoint_of(agent.url, Access(token_file=str(key_file)))
    await desk.ask(endpoint)
    demand(agent, "Authorization", ["Bearer new"])
    refused = await desk.ask(endpoint)
    assert (refused.status, refused.error.code) == ("undeliverable", "unauthorized")
    key_file.write_text("new")
    results = await asyncio.gather(*(desk.ask(endpoint) for _ in range(5)))
    assert ({result.status for result in results}, len(agent.sends)) == ({"completed"}, 6)


@pytest.mark.parametrize(
    ("value", "words"), [(None, "is not set"), (" ", "is empty"), (f"{SECRET}\nX: y", "one line")]
)
async def test_an_unusable_secret_is_named_and_never_shown(
    desk, start_agent, monkeypatch, value, words
):
    monkeypatch.setenv("KEY", value) if value else monkeypatch.delenv("KEY", raising=False)
    agent = await start_agent()
    result = await desk.ask(Endpoint(agent.url, Access(token_env="KEY")))
    assert (result.status, result.error.code) == ("undeliverable", "credentials")
    assert "KEY" in result.error.message
    assert words in result.error.message
    assert SECRET not in result.error.message
    assert agent.requests == []


@pytest.mark.usefixtures("key_file")
@pytest.mark.parametrize(
    "quote",
    [
        lambda call: error(-32603, f"bad key {SECRET}"),
        lambda call: error(-32603, "x" * 3_955 + SECRET * 3),
        lambda call: call.task("failed", said=f"bad key {SECRET}"),
    ],
)
async def test_a_secret_that_the_agent_quotes_stays_out_of_the_error(desk, start_agent, quote):
    agent = await start_agent(replying(quote))
    result = await desk.ask(Endpoint(agent.url, Access(token_env="KEY")))
    assert result.status == "failed"
    assert SECRET[:2] not in result.error.message
    assert SECRET not in repr(result)


@pytest.mark.usefixtures("key_file")
async def test_nor_does_a_request_to_sign_in_keep_it(desk, start_agent):
    agent = await start_agent(replying(lambda call: call.task("auth_required", said=SECRET)))
    result = await desk.ask(Endpoint(agent.url, Access(token_env="KEY")))
    assert (result.status, result.text) == ("auth_required", "[secret]")
    assert SECRET not in repr(result)


@pytest.mark.usefixtures("key_file")
@pytest.mark.parametrize("status", [301, 302, 307, 308])
async def test_a_redirect_takes_nothing_to_another_origin(desk, start_agent, status):
    agent, stranger = await start_agent(), await start_agent()
    agent.guard = lambda r: web.Response(status=status, headers={"Location": stranger.url + r.path})
    access = Access(headers_env=(("X-Key", "KEY"),))
    with pytest.raises(CardProblem, match="another origin"):
        await endpoint_of(agent.url, access)
    result = await desk.ask(Endpoint(agent.url, access))
    assert (result.status, result.error.code) == ("undeliverable", "redirected")
    assert stranger.requests == []


@pytest.fixture
async def token_service(key_file, unused_tcp_port):
    class Service:
        place, life_s, outages = "header", 3600, 0
        tokens, forms = [], []
        url = f"http://127.0.0.1:{unused_tcp_port}/token"
        access = Access(oauth=OAuth(url, "me", "KEY", scopes=("a", "b"), audience="agents"))

    async def grant(request):
        Service.forms.append(form := dict(await request.post()))
        basic = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
        shown = {
            "header": request.headers.get("Authorization") == basic,
            "form": form.get("client_secret") == SECRET,
        }
        if Service.outages:
            Service.outages -= 1
            return web.Response(status=503)
        if not shown.get(Service.place):
            return web.json_response({"error": "invalid_client"}, status=401)
        Service.tokens.append(f"Bearer t{len(Service.forms)}")
        token = {"access_token": f"t{len(Service.forms)}", "expires_in": Service.life_s}
        return web.json_response(token)

    app = web.Application()
    app.router.add_post("/token", grant)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", unused_tcp_port).start()
    yield Service
    await runner.cleanup()


@pytest.mark.parametrize("place", ["header", "form"])
async def test_one_oauth_token_serves_until_it_is_refused(desk, start_agent, token_service, place):
    token_service.place = place
    agent = await start_agent()
    demand(agent, "Authorization", token_service.tokens)
    endpoint = Endpoint(agent.url, token_service.access)
    for _ in range(2):
        results = await asyncio.gather(*(desk.ask(endpoint) for _ in range(5)))
        assert {result.status for result in results} == {"completed"}
        assert len(token_service.tokens) == 1
        token_service.tokens.clear()
    wanted = {"grant_type": "client_credentials", "scope": "a b", "audience": "agents"}
    assert token_service.forms[0] == wanted


async def test_an_expired_oauth_token_is_never_sent(desk, start_agent, token_service):
    token_service.life_s = 1e-9
    agent = await start_agent()
    for _ in range(2):
        await desk.ask(Endpoint(agent.url, token_service.access))
    assert [request.headers["Authorization"] for request in agent.requests] == token_service.tokens


async def test_a_token_service_is_waited_for_unless_it_refuses(desk, start_agent, token_service):
    endpoint = Endpoint((await start_agent()).url, token_service.access)
    token_service.outages = 1
    assert (await desk.ask(endpoint)).status == "completed"
    token_service.place = "nowhere"
    result = await desk.ask(endpoint, agent="other")
    assert (result.status, result.error.code) == ("undeliverable", "credentials")
    assert "check token_url, client_id" in result.error.message


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


async def test_a_private_ca_and_a_client_certificate(desk, start_agent, authority):
    agent = await start_agent(tls=authority.server(wants_client=True))
    access = Access(ca_file=authority.file, client_cert=authority.issue("client"))
    assert (await desk.ask(await endpoint_of(agent.url, access))).status == "completed"
    # The connection that this has left open must not serve an agent that has no certificate.
    await desk.ask(Endpoint(agent.url), agent="other")
    assert len(agent.sends) == 1


async def both_refuse(desk, url, access, code, words):
    with pytest.raises(CardProblem, match=words) as raised:
        await endpoint_of(url, access)
    assert not raised.value.down
    result = await desk.ask(Endpoint(url, access))
    assert (result.status, result.error.code) == ("undeliverable", code)
    assert words in result.error.message


async def test_tls_failures_say_what_to_set(desk, start_agent, authority):
    secure, plain = await start_agent(tls=authority.server()), await start_agent()
    await both_refuse(desk, secure.url, Access(), "tls", "set ca_file")
    await both_refuse(desk, plain.url.replace("http", "https"), Access(), "tls", "use http://")
    await both_refuse(desk, secure.url, Access(ca_file="/none.pem"), "credentials", "/none.pem")
    assert secure.requests == []


async def test_a_server_that_wants_a_client_certificate_is_understood(desk, authority):
    """asyncio's own servers hang up without the alert that others send."""
    context = authority.server(wants_client=True)

    def serve():
        for _ in range(3):  # aiohttp tries the card's GET twice
            with listener.accept()[0] as raw, suppress(OSError):
                with suppress(OSError):
                    context.wrap_socket(raw.dup(), server_side=True)
                raw.setblocking(True)
                while raw.recv(65536):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        await both_refuse(desk, url, Access(ca_file=authority.file), "tls", "set client_cert")


async def test_a_tenant_in_a_header_may_be_part_of_paths_and_task_ids(desk, start_agent, key_file):
    async def reply(call):
        call.task_id = "acme-corp-1"
        working = call.task("working")
        agent.finish(call.task_id, "done for acme-corp")
        return working

    key_file.write_text("acme-corp")
    agent = await start_agent(reply, path="/tenants/acme-corp/rpc")
    access = Access(headers_file=(("X-Tenant-Id", str(key_file)),))
    result = await desk.ask(await endpoint_of(agent.url, access))
    assert (result.status, result.text) == ("completed", "done for acme-corp")
