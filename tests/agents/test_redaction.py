"""A secret that an agent echoes reaches no Result, however it is spelled."""

import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from routebook.agents.answers import ProgressUpdate
from routebook.agents.progress_guard import ProgressGuard
from routebook.agents.redaction import Redactor
from routebook.schemas.agents import Access, Endpoint
from tests.support.scripted_agent import error, keep_working, replying
from tests.support.waiting import eventually

SECRET = "k3y\\with/\"odd'&<+=chars"
ESCAPES = {
    "as it is": str,
    "JSON": lambda text: json.dumps(text)[1:-1],
    "JSON twice": lambda text: json.dumps(json.dumps(text)[1:-1])[1:-1],
    "PHP's JSON": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    ".NET's JSON": lambda text: "".join(c if c.isalnum() else f"\\u{ord(c):04X}" for c in text),
    "repr": lambda text: repr(text)[1:-1],
    "URL": quote,
    "form": quote_plus,
    "URL twice": lambda text: quote(quote(text, safe="")),
    "JSON in a URL": lambda text: quote(json.dumps(text)[1:-1]),
    "HTML": html.escape,
    "JSON in HTML": lambda text: html.escape(json.dumps(text)[1:-1]),
    "hex": lambda text: text.encode().hex(),
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
}


def knowing(*values):
    redactor = Redactor()
    redactor.learn(values)
    return redactor


@pytest.mark.parametrize("escape", ESCAPES)
def test_every_spelling_is_redacted(escape):
    redacted = knowing(f"Bearer {SECRET}").redact(f"bad key {ESCAPES[escape](SECRET)} given")
    assert redacted == "bad key [secret] given"


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.text(st.characters(min_codepoint=33, max_codepoint=126), max_size=8))
def test_any_secret_is_redacted(middle):
    secret = f"head{middle}tail"
    redactor = knowing(secret)
    assert {redactor.redact(escape(secret)) for escape in ESCAPES.values()} == {"[secret]"}


@pytest.mark.parametrize("before", ["a", "ab", "abc"])
def test_a_secret_inside_other_base64_cannot_be_decoded(before):
    encoded = base64.b64encode(f"{before}{SECRET}!".encode()).decode()
    assert "[secret]" in knowing(SECRET).redact(encoded)
    file = base64.b64decode(knowing(SECRET).redact_answer({"raw": encoded})["raw"], validate=True)
    assert b"with" not in file
    assert len(file) == len(before + SECRET) + 1


def test_the_password_of_basic_authentication_is_a_secret():
    header = "Basic " + base64.b64encode(b"me:hunter2!").decode()
    assert knowing(header).redact("wrong password hunter2!") == "wrong password [secret]"


def test_a_short_value_is_redacted_from_errors_and_left_in_answers():
    redactor = knowing("acme")
    assert (redactor.redact("acme"), redactor.redact_answer("acme")) == ("[secret]", "acme")


@pytest.mark.parametrize(
    "echo",
    [
        lambda call: error(-32603, json.dumps(dict(call.request.headers))),
        lambda call: call.task("completed", json.dumps(dict(call.request.headers))),
        lambda call: call.task(artifacts=[{"parts": [{"data": {SECRET: [SECRET]}}]}]),
    ],
)
async def test_no_kind_of_result_holds_the_secret(desk, start_agent, monkeypatch, echo):
    monkeypatch.setenv("KEY", SECRET)
    agent = await start_agent(replying(echo))
    result = repr(await desk.ask(Endpoint(agent.url, Access(token_env="KEY"))))
    assert "[secret]" in result
    assert "k3y" not in result


async def test_nor_does_live_progress(desk, start_agent, monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    agent = await start_agent(
        lambda call: call.stream([call.chunk(SECRET), call.status("completed")])
    )
    await desk.ask(Endpoint(agent.url, Access(token_env="KEY"), streaming=True))
    assert (await eventually(lambda: desk.progress))[0].text == "[secret]"


async def test_nor_does_a_secret_that_is_streamed_in_pieces(desk, start_agent, monkeypatch):
    def events(call):
        pieces = ["Key: ", *(SECRET[at : at + 3] for at in range(0, len(SECRET), 3)), "."]
        chunks = [call.chunk(piece, append=True) for piece in pieces]
        return call.stream([*chunks, call.status("completed")])

    monkeypatch.setenv("KEY", SECRET)
    agent = await start_agent(events)
    result = await desk.ask(Endpoint(agent.url, Access(token_env="KEY"), streaming=True))
    stored = "".join(part["text"] for part in result.artifacts[0]["parts"])
    assert result.text == stored == "Key: [secret]."
    assert f"Key: {SECRET[:2]}".startswith("".join(progress.text for progress in desk.progress))


@pytest.mark.parametrize("escape", ESCAPES)
@pytest.mark.parametrize("size", [1, 2, 5])
def test_progress_shows_at_most_two_characters_of_a_split_secret(escape, size):
    text = f"Key: {ESCAPES[escape](SECRET)}."
    guard, shown = ProgressGuard(knowing(SECRET)), ""
    for at in range(0, len(text), size):
        chunk = ProgressUpdate([{"text": text[at : at + size]}], "", "answer", True)
        for update in guard.filter([chunk, ProgressUpdate([{"text": "Working"}], "working")]):
            shown += update.parts[0]["text"] if update.artifact_id else ""
    assert len(shown) <= len("Key: ") + 2


def test_progress_that_only_starts_like_a_secret_arrives_whole():
    guard = ProgressGuard(knowing(SECRET))
    chunks = [ProgressUpdate([{"text": text}], "", "a", True) for text in ("A ", "k3y", " word")]
    assert [guard.filter([chunk]) for chunk in chunks] == [chunks[:1], [], chunks[1:]]


@pytest.mark.parametrize("grows_in_place", [False, True])
async def test_nor_does_polled_progress(desk, start_agent, monkeypatch, grows_in_place):
    monkeypatch.setenv("KEY", SECRET)
    agent = await start_agent(keep_working)
    order = await desk.order(Endpoint(agent.url, Access(token_env="KEY")))
    (task,) = (await eventually(lambda: agent.tasks)).values()
    pieces = []
    for piece in ("Key: ", SECRET[:9], SECRET[9:-1], SECRET[-1:]):
        pieces.append(piece)
        task["artifacts"] = [agent.artifact(*(["".join(pieces)] if grows_in_place else pieces))]
        polls = len(agent.asked("get"))
        await eventually(lambda polls=polls: len(agent.asked("get")) > polls)
    task["history"] += [agent.message(piece) | {"messageId": "one"} for piece in pieces]
    task["artifacts"] = [{"artifactId": "answer", "parts": [{"data": {}}]}]
    agent.finish(task["id"])
    assert "k3y" not in repr(await desk.result(order)) + repr(desk.progress)
    assert "Key: " in repr(desk.progress)
