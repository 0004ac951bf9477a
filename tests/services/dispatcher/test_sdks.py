"""The dispatcher against servers built on the official SDKs, in every dialect that they speak."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from msgspec.structs import replace

from routebook.schemas.agents import Endpoint
from routebook.store.results import find_refusal
from tests.services.dispatcher.desk import endpoint_of
from tests.support.waiting import eventually

AGENTS = Path(__file__).parent / "sdk_agents"
TOOLS = Path(__file__).parents[3] / ".tools"
JS = TOOLS / "a2a-js-1.3.0"
SERVERS = {
    "python-1": (sys.executable, "python_current.py"),
    "python-0.3": (TOOLS / "a2a-sdk-0.3.26/bin/python", "python_older.py"),
    "python-0.2": (TOOLS / "a2a-sdk-0.2.16/bin/python", "python_older.py"),
    "js-1": ("node", "javascript.cjs"),
}
CURRENT = [
    f"{sdk}/{binding}{mode}"
    for sdk in ("python-1", "js-1")
    for binding in ("", "rest-")
    for mode in ("poll", "stream")
]
NON_BLOCKING = [*CURRENT, "python-0.3/poll", "python-0.3/stream"]
ALL = [*NON_BLOCKING, "python-0.2/poll", "python-0.2/stream"]


@pytest.fixture(scope="module")
def port_of():
    @cache
    def start(sdk):
        program, script = SERVERS[sdk]
        if not shutil.which(program) or (sdk == "js-1" and not JS.exists()):
            pytest.skip(f"{sdk} is not installed; run scripts/install-a2a-servers")
        environment = os.environ | {"NODE_PATH": str(JS / "node_modules")}
        server = subprocess.Popen(
            [program, AGENTS / script], stdout=subprocess.PIPE, env=environment
        )
        stack.enter_context(server)
        stack.callback(server.kill)
        return int(server.stdout.readline())

    with ExitStack() as stack:
        yield start


@pytest.fixture
def url(port_of, way):
    sdk, path = way.split("/")
    return f"http://127.0.0.1:{port_of(sdk)}/{path}"


@pytest.fixture
async def agent(url):
    return await endpoint_of(url)


@pytest.mark.parametrize("way", ALL)
async def test_every_kind_of_answer(desk, agent):
    async def outcome(text):
        result = await desk.ask(agent, text)
        return result.status, result.text

    assert await outcome("chunks") == ("completed", "Hello")
    if agent.streaming:
        await eventually(lambda: "".join(p.text for p in desk.progress) == "Hello")
    assert await outcome("message") == ("completed", "bare")
    assert await outcome("fail") == ("failed", "I fail")
    declined = await desk.order(agent, "reject")
    await desk.report(declined, "declined")
    assert (await find_refusal(desk.bus, declined.task_id)).text == "I reject"


@pytest.mark.parametrize("way", ALL)
async def test_parts_go_there_and_back(desk, agent):
    parts = [
        {"text": "echo"},
        {"data": {"path": "/var/log/a b.pcap"}},
        {"raw": "AAH/", "mediaType": "image/png", "filename": "a.png"},
        {"url": "https://files.example/a.pcap"},
    ]
    result = await desk.ask(agent, {"parts": parts, "metadata": {"ticket": "7"}})
    assert result.artifacts[0]["parts"] == parts


@pytest.mark.parametrize("way", ALL)
async def test_a_conversation_resumes_its_task_until_that_is_over(desk, agent):
    question = await desk.ask(agent, "ask")
    turn = {"continues": question.remote.task_id, "context_id": question.remote.context_id}
    again = await desk.ask(agent, "ask", **turn)
    answer = await desk.ask(agent, "slowly", **turn)
    afterwards = await desk.ask(agent, "thanks", **turn)
    assert {(r.status, r.text) for r in (question, again)} == {("input_required", "I ask")}
    assert (answer.status, answer.text, answer.remote) == ("completed", "slowly", question.remote)
    assert (afterwards.status, afterwards.text) == ("completed", "thanks")
    assert afterwards.remote.task_id != question.remote.task_id


@pytest.mark.parametrize("way", [*NON_BLOCKING, "python-0.2/stream"])
async def test_a_cancel_is_confirmed(desk, agent):
    order = await desk.order(agent, "wait")
    await desk.report(order, "accepted")
    await desk.cancel(order)
    result = await desk.result(order)
    assert (result.status, result.error) == ("canceled", None)


@pytest.mark.parametrize("way", CURRENT)
async def test_an_exception_in_the_agent_is_a_failure(desk, agent):
    assert (await desk.ask(agent, "raise")).status == "failed"


@pytest.mark.parametrize("way", CURRENT)
async def test_a_call_in_doubt_is_recovered(desk, agent):
    order = await desk.order(agent, "once")
    first = await desk.result(order)
    names = {"message_id": order.message_id, "context_id": order.context_id}
    recovered = await desk.ask(agent, "never sent", in_doubt=True, **names)
    assert (recovered.text, recovered.remote) == ("once", first.remote)


@pytest.mark.parametrize("way", ALL)
async def test_a_card_that_claims_the_wrong_protocol(desk, agent):
    (offer,) = agent.interfaces
    lies = [
        replace(offer, version="0.3" if offer.version == "1.0" else "1.0"),
        replace(offer, binding="JSONRPC" if offer.binding == "HTTP+JSON" else "HTTP+JSON"),
    ]
    for lie in lies:
        result = await desk.ask(replace(agent, interfaces=(lie,), streaming=True))
        assert (result.status, result.text) == ("completed", "ping"), (lie, result.error)


@pytest.mark.parametrize("way", [way for way in ALL if way.endswith("poll")])
async def test_with_no_interface_in_the_card_the_dialect_is_found(desk, url, way):
    assert (await desk.ask(Endpoint(f"{url}/a2a" if "js" in way else url))).text == "ping"
