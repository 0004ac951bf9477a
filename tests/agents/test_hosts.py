"""Hosted agents, stood in for by local servers. Every key is a dummy, and no cloud is called."""

import asyncio
import hashlib
import hmac
import json
import os
import re
import uuid
from urllib.parse import quote

import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from routebook.agents.cloud import cloud_of, default_session_header
from routebook.agents.errors import PermanentError
from routebook.schemas.agents import Access
from tests.agents.calling import card_at, send
from tests.services.dispatcher.desk import endpoint_of
from tests.support.scripted_agent import error, replying

SESSION = "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id"
RUNTIME = "/runtimes/arn%3Aaws%3Abedrock-agentcore%3Aeu-west-1%3A1%3Aruntime%2Fa/invocations/"
AWS = Access(cloud="aws", aws_region="eu-west-1")


@pytest.fixture(autouse=True)
async def outside(monkeypatch, tmp_path):
    """Hides this machine's cloud settings, and catches any request that is not for loopback."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GCE_"))]:
        monkeypatch.delenv(name)
    caught = []
    catcher = await asyncio.start_server(lambda _, to: caught.append(to.close()), "127.0.0.1", 0)
    for name in (
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "BOTO_CONFIG",
        "CLOUDSDK_CONFIG",
    ):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"):
        monkeypatch.setenv(name, "true")
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{catcher.sockets[0].getsockname()[1]}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield
    catcher.close()
    assert caught == []


@pytest.mark.parametrize(
    ("host", "cloud", "header"),
    [
        ("bedrock-agentcore.eu-west-1.amazonaws.com", "aws", SESSION),
        ("us-central1-aiplatform.googleapis.com", "google", None),
        ("bedrock-agentcore.eu-west-1.amazonaws.com.example", None, None),
        ("aiplatform.googleapis.com.example", None, None),
    ],
)
def test_only_a_vendors_own_host_implies_its_sign_in(host, cloud, header):
    url = f"https://{host}/agent"  # only parsed
    assert (cloud_of(url, Access()), default_session_header(url)) == (cloud, header)
    assert cloud_of(url, Access(token_env="TOKEN")) is None


@pytest.mark.parametrize("context_id", [str(uuid.UUID(int=7)), "short", "x" * 300, "é\r\n" * 20])
async def test_a_contexts_calls_share_one_valid_session(client_for, start_agent, context_id):
    agent = await start_agent()
    client = client_for(agent.url, session_header=SESSION)
    answer = await send(client, context_id=context_id)
    await client.for_context(context_id).get(answer.task_id)
    await send(client, context_id="another")
    sent, polled, other = (call.request.headers[SESSION] for call in agent.calls)
    assert sent == polled != other
    assert re.fullmatch(r"[\w-]{33,256}", sent)
    assert (sent == context_id) == (len(context_id) == 36)


@pytest.mark.parametrize(
    "card_path", ["/engines/1/a2a/v1/card", "/engines/1/a2a/agentCard/v1.0", "/describe"]
)
async def test_any_url_that_returns_a_card_is_one(desk, start_agent, card_path):
    agent = await start_agent(card_path=card_path, path="/engines/1/a2a")
    assert (await desk.ask(await endpoint_of(agent.url + card_path))).status == "completed"


def signature_is_right(request, body):
    """Checks SigV4 from its specification, without botocore."""
    fields = dict(re.findall(r"(\w+)=([^,]+)", request.headers["Authorization"]))
    scope, names = fields["Credential"].partition("/")[2], fields["SignedHeaders"]
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    lines = [request.method, quote(request.raw_path), "", headers, names]
    canonical = "\n".join([*lines, hashlib.sha256(body).hexdigest()])
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    key = b"AWS4dummy-secret-key"
    text = "\n".join(["AWS4-HMAC-SHA256", request.headers["X-Amz-Date"], scope, digest])
    for step in [*scope.split("/"), text]:
        key = hmac.digest(key, step.encode(), "sha256")
    return "/eu-west-1/bedrock-agentcore/" in scope and key.hex() == fields["Signature"]


async def test_sigv4_signs_the_card_request_and_the_call(client_for, start_agent, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "DUMMY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret-key")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-session-token")
    path = RUNTIME.replace("%3A", ":").replace("%2F", "/")
    quoting = replying(lambda call: call.request.headers["X-Amz-Security-Token"])
    agent = await start_agent(quoting, path=path, card_path=f"{path}.well-known/agent-card.json")
    await card_at(agent.url + RUNTIME, AWS, session_header=SESSION)
    answer = await send(client_for(agent.url + RUNTIME, access=AWS))
    fetch, call = agent.requests
    assert signature_is_right(fetch, b"")
    assert signature_is_right(call, agent.sends[0].body)
    assert (call.raw_path, answer.text) == (RUNTIME, "[secret]")
    assert len(fetch.headers[SESSION]) >= 33


async def test_googles_default_credentials_sign_in(client_for, start_agent, monkeypatch, tmp_path):
    tokens, agent = await start_agent(), await start_agent()
    tokens.guard = lambda request: web.json_response({"access_token": "g", "expires_in": 3600})
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "p", "client_email": "dummy@p.invalid"}
    account |= {"private_key": key.decode(), "token_uri": tokens.url}
    (file := tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    client = client_for(agent.url, access=Access(cloud="google"))
    for _ in range(2):
        await send(client)
    assert [request.headers["Authorization"] for request in agent.requests] == ["Bearer g"] * 2
    assert len(tokens.requests) == 1


@pytest.mark.parametrize(
    ("access", "advice"), [(AWS, "AWS_PROFILE"), (Access(cloud="google"), "gcloud auth")]
)
async def test_missing_credentials_say_what_to_do(
    client_for, start_agent, monkeypatch, tmp_path, access, advice
):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "none"))
    agent = await start_agent()
    with pytest.raises(PermanentError, match=advice):
        await send(client_for(agent.url, access=access))
    assert agent.requests == []


async def test_a_runtime_that_is_not_found_did_not_run_the_task(client_for, start_agent):
    agent = await start_agent(replying(lambda call: error(-32501, "Resource not found", 404)))
    with pytest.raises(PermanentError, match="Resource not found"):
        await send(client_for(agent.url))
