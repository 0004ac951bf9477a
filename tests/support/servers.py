"""A real NATS server that the tests share, and a namespace on it for each test."""

import socket
import uuid

import pytest

from routebook.services.local_server import local_server


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fresh_namespace():
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def nats_url(tmp_path_factory):
    """The shared server. A test that stops or configures one starts its own `local_server`."""
    with local_server(tmp_path_factory.mktemp("nats"), sync=False) as server:
        yield server.url


@pytest.fixture
def namespace():
    return fresh_namespace()
