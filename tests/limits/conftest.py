import asyncio

import pytest

from tests.coordinator.conftest import REFUND, open_rig, rig  # noqa: F401


@pytest.fixture
async def running(rig):  # noqa: F811
    return await start(rig)


async def start(rig, toml="", **options):  # noqa: F811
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
