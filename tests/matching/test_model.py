import os
import shutil
import socket
import subprocess
import sys

import pytest
from huggingface_hub import try_to_load_from_cache

from routebook.matching.matcher import Matcher
from routebook.matching.model_files import ENGLISH_MODEL, REVISIONS
from routebook.matching.models import ModelUnavailable, load_models
from routebook.schemas.rules import Matching
from tests.matching.registries import DESK, KOREAN, agent


def python(code, **variables):
    command, environment = [sys.executable, "-c", code], os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


@pytest.fixture
def dead_hub():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{deaf.getsockname()[1]}"


def test_words_alone_import_no_model_library():
    code = """
import sys
from routebook.matching.matcher import Matcher
name = Matcher([]).name
print(name, {"onnxruntime", "tokenizers", "huggingface_hub"} & set(sys.modules))
"""
    assert python(code).stdout == "words/2 set()\n"


LOAD = """
from routebook.matching.models import ModelUnavailable, load_models
from routebook.schemas.rules import Matching
try:
    print(load_models(Matching()).main.name)
except ModelUnavailable as error:
    print(error)
"""


def test_an_unreachable_hub_is_one_line(dead_hub, tmp_path):
    done = python(LOAD, HF_ENDPOINT=dead_hub, HF_HUB_CACHE=str(tmp_path), NO_PROXY="127.0.0.1")
    assert done.stdout.startswith(f"the sentence model {ENGLISH_MODEL} cannot be fetched ")
    assert (done.stdout.count("\n"), done.stderr) == (1, "")


def test_a_cached_model_needs_no_hub(model, dead_hub):
    assert python(LOAD, HF_ENDPOINT=dead_hub, NO_PROXY="127.0.0.1").stdout == model.main.name + "\n"


def test_a_folder_is_named_by_its_weights(model, tmp_path):
    for name in ("tokenizer.json", "onnx/model_quantized.onnx"):
        shutil.copy(
            try_to_load_from_cache(ENGLISH_MODEL, name, revision=REVISIONS[ENGLISH_MODEL]), tmp_path
        )
    local = load_models(Matching(str(tmp_path)))
    assert Matcher([], local).name.startswith("words/2+sha256:")
    assert (local.main.encode(["a parcel"]) == model.main.encode(["a parcel"])).all()


def test_a_folder_without_a_model_says_what_it_needs(tmp_path):
    with pytest.raises(ModelUnavailable, match=r"a folder with tokenizer\.json and model\.onnx"):
        load_models(Matching(str(tmp_path)))
    for name in ("tokenizer.json", "model.onnx"):
        (tmp_path / name).write_text("not a model")
    with pytest.raises(ModelUnavailable):
        load_models(Matching(str(tmp_path)))


def test_a_new_revision_encodes_only_new_texts(model, encoded):
    Matcher(DESK, model)
    encoded.clear()
    Matcher([*DESK, agent("legal", "Reviews contracts")], model)
    assert encoded == ["legal: Reviews contracts"]


def test_the_model_is_skipped_where_words_decide_or_it_cannot_read(model, encoded):
    matcher = Matcher(DESK + KOREAN, model)
    encoded.clear()
    texts = ["I was charged twice this month", "서버 접속이 안 돼요", "my package has not arrived"]
    matcher.match_many(texts, [None] * 3)
    assert encoded == texts[2:]


def test_a_download_reports_its_progress(model, tmp_path):
    code = """
from routebook.matching.models import load_models
from routebook.schemas.rules import Matching
seen = []
load_models(Matching(), progress=lambda *report: seen.append(report))
print(seen[-1][0], seen[-1][1] == seen[-1][2] > 20_000_000)
"""
    if os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("offline")
    assert python(code, HF_HUB_CACHE=str(tmp_path)).stdout == f"{ENGLISH_MODEL} True\n"
