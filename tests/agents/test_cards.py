"""Reading cards, finding them, and finding the endpoint that they mean."""

import codecs
import json
import socket

import msgspec
import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from routebook.agents import addresses, cards
from routebook.agents.card_shapes import parse_card, read_card_file
from routebook.agents.cards import CardFetcher
from routebook.agents.dialects import dialects_of
from routebook.agents.errors import CardProblem
from routebook.schemas import limits
from routebook.schemas.agents import Agent, Card, Endpoint, Interface, Skill
from tests.services.dispatcher.desk import endpoint_of
from tests.support.scripted_agent import replying
from tests.support.servers import free_port

SKILL = {"id": "dns", "name": "DNS", "description": "d", "tags": ["t"], "examples": ["e"]}


def at(url):
    return Agent(name="agent", uri="", url=url)


async def fetch(url):
    async with CardFetcher() as fetcher:
        return await fetcher.fetch(at(url))


async def problem_of(url):
    with pytest.raises(CardProblem) as raised:
        await fetch(url)
    return raised.value


def test_a_card_for_both_versions_lists_the_current_one_first():
    current = {"url": "/b", "protocolBinding": "HTTP+JSON", "protocolVersion": "1.0", "tenant": "x"}
    document = {
        "name": "n",
        "skills": [SKILL],
        "capabilities": {"streaming": True},
        "protocolVersion": "0.3",
        "url": "http://user:hunter2@host/a",
        "additionalInterfaces": [{"url": "host:50051", "transport": "GRPC"}],
        "supportedInterfaces": [current],
    }
    assert parse_card(document) == Card(
        "n",
        "",
        (Skill("dns", "DNS", "d", ("t",), ("e",)),),
        (Interface("/b", "HTTP+JSON", "1.0", "x"), Interface("http://host/a", "JSONRPC", "0.3")),
        streaming=True,
    )


def test_a_card_file_is_read_as_people_save_it(tmp_path):
    text = json.dumps({"name": "Zoë", "skills": [SKILL]}, indent=1, ensure_ascii=False)
    (file := tmp_path / "card.json").write_bytes(
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()
    )
    assert read_card_file(file) == parse_card(text)
    with pytest.raises(CardProblem, match=r"missing\.json cannot be read"):
        read_card_file(tmp_path / "missing.json")


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ("{", "not JSON"),
        ("[]", "not an agent card"),
        ('{"detail": "hello"}', "not an agent card"),
        ("[" * 100_000, "nested too deeply"),
        ('{"name": "n", "x": ' + "[" * 700 + "]" * 700 + "}", "nested too deeply"),
        (json.dumps({"name": "x" * limits.CARD_BYTES}), "over 512 KiB"),
        ({"name": "n", "url": "host:1", "preferredTransport": "GRPC"}, "offers only GRPC"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_usable_card_says_why(document, words):
    with pytest.raises(CardProblem, match=words):
        parse_card(document)


FIELDS = "name description skills id tags examples url supportedInterfaces protocolVersion".split()  # noqa: SIM905
URLS = st.text("htp:/[]@.\\?#%a1 \n", max_size=12) | st.sampled_from(["//evil", "http://evil/x"])
ANY_JSON = st.recursive(
    st.none() | st.integers() | URLS | st.just("\ud800"),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(FIELDS), inner),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(FIELDS), ANY_JSON), URLS)
def test_any_card_fits_the_log_and_leads_only_to_the_configured_origin(fields, advertised):
    card = parse_card({"name": "n", "url": advertised} | fields)
    assert msgspec.json.decode(msgspec.json.encode(card), type=Card) == card
    for dialect in dialects_of(Endpoint("http://home:1/agent", interfaces=card.interfaces)):
        assert dialect.get("../x").url.startswith("http://home:1/")


@pytest.mark.parametrize(
    ("url", "advertised", "paths"),
    [
        ("http://h:1", "http://0.0.0.0:9/a2a", ["/a2a", "/"]),
        ("http://h:1", "0.0.0.0:9", ["/"]),
        ("http://h:1/p", "http://h:1/p/rpc", ["/p/rpc", "/p"]),
        ("http://h:1/p", "http://inside:9/", ["/p", "/p/"]),
        ("http://h:1/p", "http://inside:9/a2a", ["/p/a2a", "/p"]),
        ("http://h:1/p", "http://0.0.0.0:1/a2a", ["/p/a2a", "/p", "/a2a"]),
        ("http://h:1/p/a2a", "http://inside:9/a2a", ["/p/a2a", "/p/a2a/"]),
        ("http://h:1/p/.well-known/agent.json", "http://inside:9", ["/p/"]),
    ],
)
def test_where_an_advertised_endpoint_may_be(url, advertised, paths):
    assert addresses.endpoints(url, advertised) == [f"http://h:1{path}" for path in paths]


@pytest.mark.parametrize("host", ["0.0.0.0", "localhost", "127.0.0.1"])
async def test_the_configured_host_wins_over_the_cards(desk, start_agent, host):
    agent, stranger = await start_agent(version="0.3", path="/a2a"), await start_agent(path="/a2a")
    agent.card_changes = {"url": f"http://{host}:{stranger.port}/a2a"}
    assert (await desk.ask(agent)).status == "completed"
    assert stranger.requests == []


@pytest.mark.parametrize(
    ("configured", "card_path", "path"),
    [
        ("", "/.well-known/agent.json", "/"),
        ("/team/a", "/team/a/.well-known/agent-card.json", "/team/a/"),
        ("/team/a/", "/team/a/.well-known/agent.json", "/team/a/rpc"),
        ("/a2a", "/.well-known/agent-card.json", "/a2a"),
        ("/cards/a.json", "/cards/a.json", "/a2a"),
    ],
)
async def test_a_card_is_found_where_agents_keep_it(desk, start_agent, configured, card_path, path):
    agent = await start_agent(card_path=card_path, path=path)
    assert (await desk.ask(await endpoint_of(agent.url + configured))).status == "completed"


async def test_a_mistyped_path_does_not_find_another_agents_card(start_agent):
    problem = await problem_of((await start_agent()).url + "/biling")
    assert "no agent card at" in str(problem)
    assert not problem.down


async def test_the_dialect_that_works_is_remembered(desk, start_agent):
    agent = await start_agent(version="0.3")
    agent.card_changes = {"protocolVersion": "1.0"}
    endpoint = await endpoint_of(agent.url)
    for version in ("0.3", "0.3", "1.0", "1.0"):  # the agent is upgraded half way
        agent.version = version
        assert (await desk.ask(endpoint)).status == "completed"
    assert len([request for request in agent.requests if request.method == "POST"]) == 6


@pytest.mark.parametrize(
    ("response", "words", "down"),
    [
        (lambda: web.Response(status=502), "HTTP 502", True),
        (lambda: web.Response(status=500), "HTTP 500", False),
        (lambda: web.Response(status=401), "wants credentials", False),
        (lambda: web.Response(text="<!doctype html>"), "a web page", False),
        (lambda: web.Response(body=b" " * limits.MIB * 4), "over 512 KiB", False),
        (lambda: web.Response(status=302, headers={"Location": "/x"}), "in a loop", False),
    ],
)
async def test_a_failed_fetch_says_why(start_agent, response, words, down):
    agent = await start_agent()
    agent.guard = lambda request: response()
    problem = await problem_of(agent.url)
    assert words in str(problem)
    assert problem.down == down
    async with CardFetcher() as fetcher:
        assert await fetcher.answers(at(agent.url)) != down


async def test_an_agent_that_is_not_there_is_down():
    problem = await problem_of(f"http://127.0.0.1:{free_port()}")
    assert problem.down
    assert "nothing is listening" in str(problem)


async def test_a_fetch_is_bounded_in_time(monkeypatch):
    monkeypatch.setattr(cards, "FETCH_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        problem = await problem_of(f"http://127.0.0.1:{mute.getsockname()[1]}")
    assert problem.down
    assert "did not answer within 0.1 s" in str(problem)


async def test_a_fetcher_follows_an_agent_through_a_restart(start_agent):
    agent = await start_agent(skills=["dns"])
    async with CardFetcher() as fetcher:
        first = await fetcher.fetch(at(agent.url))
        await agent.stop()
        assert not await fetcher.answers(at(agent.url))
        await agent.start()
        assert await fetcher.fetch(at(agent.url)) == first


async def test_a_redirect_within_the_origin_is_followed(desk, start_agent):
    agent = await start_agent(path="/a2a/", version="0.3")
    agent.card_changes = {"url": "/a2a"}
    moved = {"Location": "/a2a/"}
    agent.guard = lambda r: web.Response(status=307, headers=moved) if r.path == "/a2a" else None
    for _ in range(2):
        assert (await desk.ask(agent)).status == "completed"
    assert [r.path for r in agent.requests if r.method == "POST"] == ["/a2a", "/a2a/", "/a2a/"]


async def test_no_cookie_is_kept_and_loopback_is_not_proxied(desk, start_agent, monkeypatch):
    def with_cookie(call):
        response = web.json_response(call.agent.envelope(call.say("hi")))
        response.set_cookie("session", "private")
        return response

    agent, proxy = await start_agent(replying(with_cookie)), await start_agent()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    endpoint = await endpoint_of(f"http://localhost:{agent.port}")
    for _ in range(2):
        assert (await desk.ask(endpoint)).text == "hi"
    assert not any("Cookie" in request.headers for request in agent.requests)
    assert proxy.requests == []
