import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from routebook.broker.connection import NatsSettings, open_bus
from routebook.broker.streams import declare
from routebook.replay.sources import LiveLog, open_file
from routebook.store.keys import Keys
from tests.replay.forging import batches_in, sealed
from tests.replay.scribe import Scribe
from tests.replay.story import open_desk
from tests.replay.write_stored import write_story
from tests.support.servers import fresh_namespace


@pytest.fixture(scope="session")
def story(nats_url, tmp_path_factory):
    """The story's log, live and exported. No test changes it."""
    namespace, folder = fresh_namespace(), tmp_path_factory.mktemp("story")
    scribe, checkpoint = asyncio.run(write_story(nats_url, namespace, folder / "keys", folder))
    return SimpleNamespace(
        settings=NatsSettings(nats_url, namespace),
        namespace=namespace,
        scribe=scribe,
        checkpoint=checkpoint,
        folder=folder,
        plain=folder / "log.jsonl",
        full=folder / "with-content.jsonl",
        batches=batches_in(folder / "log.jsonl"),
    )


@pytest.fixture(params=["live", "file"])
async def source(request, story):
    """The contract: every test that takes this holds for both sources."""
    if request.param == "file":
        with open_file(story.full) as file:
            yield file
    else:
        async with open_bus(story.settings) as bus, story.scribe.giving_keys(bus):
            yield LiveLog(bus)


@pytest.fixture
def plain_file(story):
    with open_file(story.plain) as file:
        yield file


@pytest.fixture
def desk(namespace, tmp_path):
    """A scribe with the story's agents, and no task yet."""
    open_desk(scribe := Scribe(Keys(tmp_path / "keys", namespace), namespace))
    return scribe


class _LogAlone(LiveLog):
    has_content = False


@pytest.fixture(params=["live", "file"])
async def source_of(request, story, nats_url, namespace, tmp_path):
    """Makes a source of any batches."""

    async def make(batches):
        if request.param == "file":
            (path := tmp_path / "forged.jsonl").write_bytes(sealed(batches, story.namespace))
            return stack.enter_context(open_file(path))
        bus = await stack.enter_async_context(open_bus(NatsSettings(nats_url, namespace)))
        await declare(bus, 1)
        for batch in batches:
            await bus.publish(bus.names.log, batch)
        return _LogAlone(bus)

    async with AsyncExitStack() as stack:
        yield make
