import os

import pytest

from routebook.matching.model import ModelUnavailable, load_model


@pytest.fixture(scope="session")
def model():
    try:
        return load_model("default")
    except ModelUnavailable:
        if os.environ.get("HF_HUB_OFFLINE"):
            pytest.skip("offline, and the sentence model is not cached")
        raise


@pytest.fixture(params=["words", "default"])
def either_model(request):
    return request.getfixturevalue("model") if request.param == "default" else None
