import asyncio

import pytest

from tests.support.rig import REFUND


@pytest.fixture
async def running(rig):
    return await start(rig)


async def start(rig, toml="", **options):
    """Gives the rig a leader, a dispatcher, and `unless_it_dies`, which spares a long wait."""
    jobs = [(await rig.coordinator(toml, **options)).job, (await rig.dispatcher()).job]

    async def unless_it_dies(work):
        work = asyncio.ensure_future(work)
        done, _ = await asyncio.wait([work, *jobs], timeout=60, return_when="FIRST_COMPLETED")
        work.cancel()
        for job in done:
            job.result()
        assert work in done
        return work.result()

    async def still_works():
        assert (await unless_it_dies(rig.book.ask(REFUND))).status == "completed"
        assert rig.bus.reconnects == 0

    rig.unless_it_dies, rig.still_works = unless_it_dies, still_works
    return rig
