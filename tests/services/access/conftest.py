import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Where the owner's password is left."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"
