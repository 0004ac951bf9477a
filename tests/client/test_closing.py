import asyncio

import pytest

import routebook
from routebook.services.local_server import local_server


@pytest.mark.parametrize("turns_of_the_loop", range(4))
async def test_a_client_closes_quietly_just_after_its_server_has_died(tmp_path, turns_of_the_loop):
    with local_server(tmp_path, sync=False) as server:
        async with routebook.connect(server.url) as book:
            await book._bus.connection.flush()
            await asyncio.sleep(0)
            server.process.kill()
            server.process.wait()
            for _ in range(turns_of_the_loop):
                await asyncio.sleep(0)
    assert book._bus.connection.is_closed


async def test_tasks_that_share_a_connection_each_close_their_own_client(nats_url):
    connection = routebook.connect(nats_url)
    first_is_open, second_is_open = asyncio.Event(), asyncio.Event()

    async def first():
        async with connection as book:
            first_is_open.set()
            await second_is_open.wait()
        return book

    leaving = asyncio.create_task(first())
    await first_is_open.wait()
    async with connection as book:
        second_is_open.set()
        assert (await leaving)._bus.connection.is_closed
        assert book._bus.connection.is_connected
