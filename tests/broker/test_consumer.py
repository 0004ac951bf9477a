import asyncio
import re
from contextlib import aclosing

from routebook.broker.consumer import follow
from routebook.broker.objects import get_object, put_object
from routebook.broker.streams import declare
from routebook.services.local_server import local_server
from tests.support.waiting import eventually


async def read(pages, count):
    messages = []
    while len(messages) < count:
        messages += await anext(pages)
    return [message.data for message in messages]


async def test_a_reader_gets_every_message_once_whatever_its_size_or_headers(rig):
    await declare(rig.bus, 1)
    sent = [b"%d" % n for n in range(2_500)] + [bytes([n]) * 900_000 for n in range(20)] + [b""]
    for data in sent:
        await rig.bus.publish(rig.names.tasks(), data, {"Status": "100"})
    async with aclosing(follow(rig.bus, rig.names.task_stream, after=1)) as pages:
        assert await read(pages, len(sent) - 1) == sent[1:]


async def test_a_reader_goes_on_after_the_server_restarts(open_rig, tmp_path):
    with local_server(tmp_path / "data") as server:
        rig = await open_rig(server.url)
        await declare(rig.bus, 1)
        await rig.bus.publish(rig.names.tasks(), b"before")
        pages = await rig.stack.enter_async_context(
            aclosing(follow(rig.bus, rig.names.task_stream))
        )
        assert await read(pages, 1) == [b"before"]
    with local_server(tmp_path / "data", port=server.port):
        reading = asyncio.create_task(read(pages, 1))
        await eventually(lambda: rig.bus.reconnects)
        await rig.bus.publish(rig.names.tasks(), b"after")
        assert await reading == [b"after"]


async def test_a_scan_finds_what_is_left_after_the_last_message_is_deleted(rig):
    await declare(rig.bus, 1)
    for data in (b"one", b"two", b"three"):
        last = await rig.bus.publish(rig.names.tasks(), data)
    await rig.bus.api(f"STREAM.MSG.DELETE.{rig.names.task_stream}", {"seq": last})
    for subject in (None, rig.names.tasks()):
        found = await rig.messages(rig.names.task_stream, subject)
        assert [message.data for message in found] == [b"one", b"two"]
    assert await rig.messages(rig.names.task_stream, rig.names.tasks("unused")) == []


async def test_an_object_is_one_that_other_nats_clients_read(rig):
    await declare(rig.bus, 1)
    data = bytes(range(256)) * 6_000
    name = await put_object(rig.bus, rig.names.body_bucket, "=key", data)
    store = await rig.bus.connection.jetstream().object_store(rig.names.body_bucket)
    assert (await store.get(name)).data == data
    assert await get_object(rig.bus, rig.names.body_bucket, name) == data


async def test_a_message_has_one_time_however_it_is_read(bus, monkeypatch):
    """A leader compares the two, and takes a difference for a replaced stream."""
    sequence = await bus.publish(bus.names.tasks(), b"{}")
    async with aclosing(follow(bus, bus.names.task_stream)) as pages:
        [followed] = await anext(pages)
    request = bus.request

    async def at_the_end_of_its_millisecond(*arguments):
        return re.sub(rb"(:\d\d)\.?\d*Z", ending, await request(*arguments))

    ending = rb"\1.%03d999900Z" % (followed.time_ms % 1000)
    monkeypatch.setattr(bus, "request", at_the_end_of_its_millisecond)
    assert (await bus.get(bus.names.task_stream, sequence)).time_ms == followed.time_ms
