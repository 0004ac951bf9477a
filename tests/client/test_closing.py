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
