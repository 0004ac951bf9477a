"""An OpenAI-style embeddings API, served here from the default model."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from routebook.matching.matcher import Matcher
from routebook.matching.models import ModelUnavailable, load_models
from routebook.schemas.rules import EmbeddingsApi, Matching
from tests.matching.registries import DESK, DESK_PARAPHRASES, OFF_TOPIC, best_of, relevant


@pytest.fixture
def api(model, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.calls.add((self.path, self.headers["Authorization"], request["model"]))
            # Like many hosted models, it gives any two texts a high cosine.
            vectors = (model.main.encode(request["input"]) + 0.08).tolist()
            rows = [{"index": at, "embedding": one} for at, one in enumerate(vectors)]
            status, body = server.answer or (200, json.dumps({"data": rows[::-1]}))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("EMBEDDINGS_TOKEN", "dummy")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.calls, server.answer = set(), None
        server.settings = Matching(EmbeddingsApi(url, "small", "EMBEDDINGS_TOKEN"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_the_api_routes_by_meaning_and_refuses_other_subjects(api):
    matcher = Matcher(DESK, load_models(api.settings))
    assert matcher.name.startswith("words/2+small@api:")
    for text, expected in DESK_PARAPHRASES.items():
        assert relevant(matcher, text) == [expected]
    assert [text for text in OFF_TOPIC[:6] if relevant(matcher, text)] == []
    assert api.calls == {("/v1/embeddings", "Bearer dummy", "small")}


def test_while_the_api_fails_words_route_and_are_unsure(api):
    matcher, api.answer = Matcher(DESK, load_models(api.settings)), (503, "")
    best = best_of(matcher, "Where has the parcel of my aunt gone?")
    assert (best.agent, best.is_sure) == ("shipping", False)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((401, "dummy is not a key"), "answered HTTP 401"),
        ((200, "<html>"), "did not answer with one embedding for each text"),
        ((200, '{"data": []}'), "did not answer with one embedding for each text"),
    ],
)
def test_a_bad_answer_is_named_and_never_quoted(api, answer, cause):
    api.answer = answer
    with pytest.raises(ModelUnavailable, match=f"/v1/embeddings {cause}$"):
        load_models(api.settings)


def test_a_missing_token_is_named(api, monkeypatch):
    monkeypatch.delenv("EMBEDDINGS_TOKEN")
    with pytest.raises(ModelUnavailable, match="EMBEDDINGS_TOKEN is not set"):
        load_models(api.settings)
