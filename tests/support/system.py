"""The whole of Routebook for a test: in this process, or as `routebook up` processes."""

import itertools
import os
import re
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack

import pytest
from msgspec.structs import replace

from routebook.broker.connection import NatsSettings
from routebook.client.asynchronous import open_client
from routebook.client.configs import read_config
from routebook.services.system import open_system
from tests.support.waiting import wait_until

ROUTEBOOK = [sys.executable, "-m", "routebook"]


def write_config(path, toml):
    """Words-only matching, unless the text has its own [matcher]: no test waits for a model."""
    path.write_text(toml if "[matcher]" in toml else f'{toml}\n[matcher]\nmodel = "none"\n')
    return path


def agents_toml(urls):
    return "".join(f'[agents."{name}"]\nurl = "{url}"\n' for name, url in urls.items())


@pytest.fixture
async def start_system(nats_url, namespace, tmp_path):
    """`book = await start_system(toml)` runs a coordinator and a dispatcher in this process."""
    async with AsyncExitStack() as stack:

        async def start(toml="", only=None, http=None):
            settings = NatsSettings(nats_url, namespace)
            first = read_config(write_config(tmp_path / "routebook.toml", toml))
            system = open_system(
                settings, tmp_path / "keys", replace(first, only_if_new=True), only=only, http=http
            )
            await (await stack.enter_async_context(system)).ready()
            return await stack.enter_async_context(open_client(settings))

        yield start


def run_routebook(*words, env=None, **options):
    return subprocess.run(
        [*ROUTEBOOK, *map(str, words)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=100,
        **options,
    )


class Process(subprocess.Popen):
    """A child whose output goes to a file. Leaving its `with` block kills it."""

    def __init__(self, words, log, env=None, cwd=None):
        self.log = log
        with log.open("wb") as file:
            super().__init__(
                list(map(str, words)),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=os.environ | (env or {}),
                cwd=cwd,
            )

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, pattern):
        """Blocks until the output matches. An async test calls it with `asyncio.to_thread`."""

        def found():
            ended = self.poll() is not None
            match = re.search(pattern, self.output, re.MULTILINE)
            assert match or not ended, f"ended with {self.returncode}:\n{self.output}"
            return match

        return wait_until(found, timeout_s=90)

    def ready(self):
        """Blocks until `up` is ready, and returns its server's URL."""
        return self.wait_for(r"^ready.* at (\S+)$")[1]


@pytest.fixture
def start_up(tmp_path):
    """`start_up("--nats", url, ...)` starts `routebook up` in `tmp_path`, and returns at once."""
    numbers = itertools.count()
    with ExitStack() as stack:

        def start(*words, env=None):
            log = tmp_path / f"up-{next(numbers)}.log"
            return stack.enter_context(Process([*ROUTEBOOK, "up", *words], log, env, tmp_path))

        yield start


@pytest.fixture(scope="session")
def netops_urls(tmp_path_factory):
    """The demo's two a2a-sdk agents, in a process of their own: {name: URL}."""
    words = [sys.executable, "-m", "routebook.services.demo", "--port", "0"]
    with Process(words, tmp_path_factory.mktemp("netops") / "agents.log") as agents:
        agents.wait_for(r"Performance_Agent\n")
        yield {name: url for url, name in re.findall(r"^(http\S+) (\w+)$", agents.output, re.M)}
