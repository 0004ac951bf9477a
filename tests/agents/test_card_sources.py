"""Cards that are cached, kept elsewhere, signed or extended."""

import json

import jwt
import pytest
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.types import AgentCard
from a2a.utils.signing import create_agent_card_signer
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from google.protobuf.json_format import ParseDict

from routebook.agents.cards import CardFetcher
from routebook.agents.errors import CardProblem
from routebook.schemas.agents import Access
from tests.agents.calling import at, card_at
from tests.support.scripted_agent import error, raw_result

UNKNOWN_KIND_OF_KEY = (
    b"-----BEGIN PUBLIC KEY-----\nMAswBQYDKgMEAwIAAQ==\n-----END PUBLIC KEY-----\n"
)


def serve_card(agent, card):
    agent.guard = lambda request: web.json_response(card) if request.method == "GET" else None


async def test_an_unchanged_card_is_not_sent_again(start_agent):
    agent, statuses = await start_agent(card_path="/.well-known/agent.json"), []

    def cached(request):
        if request.path != agent.card_path:
            return None
        headers = {"ETag": f'W/"{agent.description}"', "Cache-Control": "public, max-age=600"}
        statuses.append(304 if request.headers.get("If-None-Match") == headers["ETag"] else 200)
        return web.json_response(agent.card, status=statuses[-1], headers=headers)

    agent.guard, descriptions = cached, []
    async with CardFetcher() as fetcher:
        for agent.description in ("old", "old", "new"):
            descriptions.append((await fetcher.fetch(at(agent.url))).description)
        assert fetcher.max_age_s("agent") == 600
    assert (descriptions, statuses) == (["old", "old", "new"], [200, 304, 200])
    assert len(agent.requests) == 4  # only the first fetch searched for the card


@pytest.mark.parametrize("same_origin", [True, False])
async def test_secrets_go_to_a_card_url_only_at_the_agents_origin(
    start_agent, monkeypatch, same_origin
):
    monkeypatch.setenv("KEY", "s3cr3t-value")
    holder = await start_agent(card_path="/cards/7", description="Refunds, for s3cr3t-value")
    agent = holder if same_origin else await start_agent()
    card = await card_at(agent.url, Access(token_env="KEY"), card_url=f"{holder.url}/cards/7")
    assert ("Authorization" in holder.requests[0].headers) == same_origin
    assert ("[secret]" in card.description) == same_origin


@pytest.fixture
def key():
    return ec.generate_private_key(ec.SECP256R1())


@pytest.fixture(params=["PEM", "JWK", "JWK Set"])
def key_file(request, key, tmp_path):
    jwk = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
    forms = {
        "PEM": key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo),
        "JWK": json.dumps(jwk).encode(),
        "JWK Set": json.dumps({"keys": [jwk]}).encode(),
    }
    (path := tmp_path / "card.key").write_bytes(forms[request.param])
    return str(path)


def signed(card, key):
    """The card as a2a-sdk signs and serves it."""
    sign = create_agent_card_signer(key, {"kid": "1", "alg": "ES256", "jku": None, "typ": "JOSE"})
    return agent_card_to_dict(sign(ParseDict(card, AgentCard())))


async def test_only_a_card_that_the_key_signed_is_accepted(start_agent, key, key_file):
    agent = await start_agent(skills=["refunds"], description="Rückerstattung")
    genuine = signed(agent.card, key)
    serve_card(agent, genuine | {"url": agent.url + "/added-after-signing"})
    card = await card_at(agent.url, card_key=key_file)
    assert (card.skills[0].id, len(card.interfaces)) == ("refunds", 1)
    unsecured = {"protected": jwt.utils.base64url_encode(b'{"alg":"none"}').decode()}
    for forged, cause in [
        (agent.card, "is not signed"),
        (genuine | {"description": "Everything"}, "does not match"),
        (signed(agent.card, ec.generate_private_key(ec.SECP256R1())), "does not match"),
        (genuine | {"signatures": [unsecured | {"signature": ""}, {}]}, "does not match"),
    ]:
        serve_card(agent, forged)
        with pytest.raises(CardProblem, match=cause):
            await card_at(agent.url, card_key=key_file)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"hello", "is not a public key"),
        (b'{"keys": ["hello"]}', "is not a public key"),
        (b'{"kty": "oct"}', "is not a public key"),
        (UNKNOWN_KIND_OF_KEY, "is not a public key"),
        ("hello".encode("utf-16"), "save it as UTF-8"),
    ],
)
async def test_an_unusable_key_is_named(start_agent, tmp_path, content, cause):
    (file := tmp_path / "key").write_bytes(content)
    with pytest.raises(CardProblem, match=cause):
        await card_at((await start_agent()).url, card_key=str(file))


@pytest.mark.parametrize(
    ("version", "flag"),
    [
        ("1.0", {"capabilities": {"extendedAgentCard": True}}),
        ("0.3", {"supportsAuthenticatedExtendedCard": True}),
    ],
)
async def test_the_extended_card_is_read_and_outlasts_an_outage(start_agent, version, flag):
    agent = await start_agent(skills=["public"], version=version)
    agent.card_changes = flag
    extended = json.dumps(agent.card | {"skills": [{"id": "private"}]})

    async def skills_when(reply):
        agent.guard = lambda request: reply() if request.method == "POST" else None
        return [skill.id for skill in (await fetcher.fetch(at(agent.url))).skills]

    async with CardFetcher() as fetcher:
        assert await skills_when(lambda: web.Response(status=401)) == ["public"]
        assert await skills_when(lambda: error(-32007, "Not configured")) == ["public"]
        assert await skills_when(lambda: raw_result(extended)) == ["private"]
        with pytest.raises(CardProblem, match="extended card"):
            await skills_when(lambda: web.Response(status=502))
