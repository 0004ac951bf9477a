import os

import pytest

from routebook.matching.models import NO_MODELS, ModelUnavailable, load_models
from routebook.schemas.rules import Matching


@pytest.fixture(scope="session")
def model():
    try:
        return load_models(Matching())
    except ModelUnavailable:
        if os.environ.get("HF_HUB_OFFLINE"):
            pytest.skip("offline, and the sentence model is not cached")
        raise


@pytest.fixture(params=["words", "default"])
def either_model(request):
    return request.getfixturevalue("model") if request.param == "default" else NO_MODELS


@pytest.fixture
def encoded(model, monkeypatch):
    texts, encode = [], model.main.encode
    monkeypatch.setattr(model.main, "encode", lambda some: texts.extend(some) or encode(some))
    return texts


@pytest.fixture(scope="session")
def both_models(model):
    try:
        return model.with_multilingual()
    except ModelUnavailable:
        if os.environ.get("HF_HUB_OFFLINE"):
            pytest.skip("offline, and the multilingual model is not cached")
        raise
