"""Agents built with real frameworks and stub models, each in an environment of its own."""

import os
import subprocess
from contextlib import ExitStack
from functools import cache
from itertools import product
from pathlib import Path

import pytest

from routebook.agents.checkup import check_agents
from routebook.schemas.agents import Agent
from tests.services.dispatcher.desk import endpoint_of

AGENTS = Path(__file__).parent / "frameworks"
TOOLS = Path(__file__).parents[2] / ".tools"
ENVIRONMENTS = {"agno": "agno", "adk": "google-adk", "strands": "strands", "older_rest": "strands"}
OFFLINE = {
    "AGNO_TELEMETRY": "false",
    "OTEL_SDK_DISABLED": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
}
# agno's endpoint only streams, and reports "completed" even when its model has failed.
NOT_AGNO = ["adk", "strands/chunks", "strands/statuses", "older_rest"]


@pytest.fixture(scope="module")
def url_of():
    @cache
    def start(framework):
        python = TOOLS / ENVIRONMENTS[framework] / "bin/python"
        if not python.exists():
            pytest.skip(f"{framework} is not installed; run scripts/install-agent-frameworks")
        server = subprocess.Popen(
            [python, AGENTS / f"{framework}_agent.py"],
            stdout=subprocess.PIPE,
            env=os.environ | OFFLINE,
            text=True,
        )
        stack.enter_context(server)
        stack.callback(server.kill)
        return next(line.strip() for line in server.stdout if line.startswith("http://"))

    def url(name):
        framework, slash, path = name.partition("/")
        return start(framework) + slash + path

    with ExitStack() as stack:
        yield url


@pytest.mark.parametrize("name", ["agno", *NOT_AGNO])
async def test_the_check_passes(url_of, name):
    (checkup,) = await check_agents([Agent(name="billing", uri="", url=url_of(name))])
    assert checkup.ok, checkup.problem


@pytest.mark.parametrize(("name", "streaming"), [("agno", None), *product(NOT_AGNO, [None, False])])
async def test_the_answer_is_whole_and_holds_no_reasoning(desk, url_of, name, streaming):
    result = await desk.ask(await endpoint_of(url_of(name), streaming=streaming), "My refund?")
    assert (result.status, result.text.strip()) == ("completed", "The refund was sent on Monday.")


@pytest.mark.parametrize("name", NOT_AGNO)
async def test_a_rate_limited_model_fails_the_task(desk, url_of, name):
    assert (await desk.ask(await endpoint_of(url_of(name)), "raise")).status == "failed"


@pytest.mark.parametrize("streaming", [True, False])
async def test_parts_and_questions_over_the_older_http_json(desk, url_of, streaming):
    agent = await endpoint_of(url_of("older_rest"), streaming=streaming)
    question = await desk.ask(agent, "ask")
    assert (question.status, question.text) == ("input_required", "ask")
    parts = [
        {"text": "echo"},
        {"data": {"order": "A7"}},
        {"raw": "AAH/", "mediaType": "image/png", "filename": "a.png"},
        {"url": f"{agent.url}/a.pdf"},
    ]
    turn = {"continues": question.remote.task_id, "context_id": question.remote.context_id}
    answer = await desk.ask(agent, {"parts": parts}, **turn)
    assert (answer.artifacts[0]["parts"], answer.remote) == (parts, question.remote)
