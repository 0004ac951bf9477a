"""A real NATS server that the tests share, and a namespace on it for each test."""

import os
import socket
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from routebook.broker.connection import NatsSettings, open_bus
from routebook.broker.streams import declare
from routebook.services.local_server import local_server


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fresh_namespace():
    return f"t{uuid.uuid4().hex[:12]}"


def docker_answers():
    if not (os.environ.get("DOCKER_HOST") or Path("/var/run/docker.sock").exists()):
        return False
    import docker

    try:
        with closing(docker.from_env(timeout=5)) as engine:
            return engine.ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextmanager
def nats_in_docker():
    from testcontainers.community.nats import NatsContainer

    container = NatsContainer("nats:2.15.1-alpine", jetstream=True)
    container.ports = {"4222": ("127.0.0.1", None)}  # it has no password, so loopback only
    with container:
        yield container.nats_uri()


@pytest.fixture(scope="session")
def nats_url(tmp_path_factory):
    """The shared server. A test that stops or configures one starts its own `local_server`."""
    if docker_answers():
        with nats_in_docker() as url:
            yield url
    else:
        with local_server(tmp_path_factory.mktemp("nats"), sync=False) as server:
            yield server.url


@pytest.fixture
def namespace():
    return fresh_namespace()


@pytest.fixture
async def bus(nats_url, namespace):
    """A connection to the test's namespace, which has its streams and no service."""
    async with open_bus(NatsSettings(nats_url, namespace)) as bus:
        await declare(bus, 1)
        yield bus
