import asyncio
import re
import secrets
import shutil
from functools import partial

import pytest

import routebook
from bench.faults.site import Site
from routebook.broker import trimming
from routebook.broker.bus import retry_forever
from routebook.broker.connection import open_bus
from routebook.broker.streams import declare, set_accepting, stream_configs
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.services.local_server import find_program, version_of
from tests.archive.conftest import Desk
from tests.support.rig import REFUND
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.timeout(300),
    pytest.mark.skipif(version_of(find_program()) < (2, 10), reason="needs nats-server 2.10"),
]


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path, nodes=3, copies=0) as site:
        yield site


async def copies(rig):
    infos = [
        await retry_forever(lambda n=name: rig.bus.info(n)) for name in stream_configs(rig.names)
    ]
    return {info["config"]["num_replicas"] for info in infos}


async def assert_waits_for(absent, rig, caplog, warning):
    starting = asyncio.create_task(rig.coordinator("[storage]\nreplicas = 3"))
    await eventually(lambda: starting.done() or warning in caplog.text, 120)
    await asyncio.gather(*(server.start() for server in absent))
    await starting
    await rig.dispatcher()
    assert (await rig.book.ask(REFUND)).status == "completed"
    assert await copies(rig) == {3}


async def test_a_coordinator_waits_for_its_cluster_to_form(site, open_rig, caplog):
    await site.servers[0].start()
    rig = await open_rig(site.settings.url)
    await assert_waits_for(site.servers[1:], rig, caplog, "waiting for NATS")


async def test_a_coordinator_waits_for_a_server_for_each_replica(site, open_rig, caplog):
    await site.start_servers()
    rig = await open_rig(site.settings.url)
    await retry_forever(lambda: rig.bus.api("INFO"))
    await site.servers[2].stop()
    await assert_waits_for(site.servers[2:], rig, caplog, "too few NATS servers")


async def test_replicas_added_by_apply_outlive_the_first_server(site, open_rig):
    await site.start_servers()
    rig = await open_rig(site.settings.url)
    leader = await rig.coordinator()
    await rig.dispatcher()
    first = await rig.book.ask(REFUND)
    home = (await rig.bus.info(rig.names.log_stream))["cluster"]["leader"]

    # A new cluster can take a while to learn that it has three servers to place streams on.
    await retry_forever(lambda: rig.book.apply(rig.config("[storage]\nreplicas = 3")))
    assert await copies(rig) == {3}
    next(server for server in site.servers if server.log.stem == home).kill()

    assert (await rig.book.ask(REFUND)).status == "completed"
    assert await rig.book.result(first.task_id) == first
    assert not leader.job.done()


async def test_a_cluster_is_restored_from_its_servers_folders(site, open_rig, tmp_path):
    await site.start_servers()
    rig = await open_rig(site.settings.url)
    services = [await rig.coordinator("[storage]\nreplicas = 3"), await rig.dispatcher()]
    first = await rig.book.ask(REFUND)
    await services[1].service.drain()
    services[0].service.stop()
    await asyncio.gather(*(service.job for service in services))
    await asyncio.gather(*(server.stop() for server in site.servers))
    for name in ("keys", *(server.log.stem for server in site.servers)):
        backup = shutil.copytree(tmp_path / name, tmp_path / "backup" / name)
        shutil.rmtree(tmp_path / name)
        shutil.copytree(backup, tmp_path / name)

    await site.start_servers()
    await rig.coordinator("[storage]\nreplicas = 3")
    await rig.dispatcher()
    await rig.book.publish(REFUND, id=first.task_id)
    assert (await rig.book.ask(REFUND)).status == "completed"
    assert (await rig.book.result(first.task_id), len(rig.agent.sends)) == (first, 2)
    assert (await verify(LiveLog(rig.bus))).ok


async def test_shutting_the_gate_under_load_leaves_every_copy_whole(site):
    await site.start_servers()
    async with open_bus(site.settings) as bus:
        await retry_forever(lambda: declare(bus, 3))
        stream, accepted, refused = bus.names.task_stream, [], []

        async def publish():
            while True:
                task = f'{{"text": "task {secrets.token_hex(8)}"}}'.encode()
                try:
                    await bus.publish(bus.names.tasks(), task)
                    accepted.append(task)
                except routebook.RoutebookError as error:
                    refused.append(str(error))

        publishers = [asyncio.create_task(publish()) for _ in range(30)]
        for accepting in (False, True) * 4:
            heard = accepted if accepting else refused
            await retry_forever(partial(set_accepting, bus, accepting))
            enough = len(heard) + 60
            await eventually(lambda: len(heard) > enough)  # noqa: B023
        for publisher in publishers:
            publisher.cancel()

    def is_whole(server):
        blocks = (site.folder / server.log.stem).glob(f"**/{stream}/msgs/*.blk")
        stored = b"".join(block.read_bytes() for block in blocks)
        return set(re.findall(rb'\{"text": "task \w+"\}', stored)) >= set(accepted)

    await eventually(lambda: all(map(is_whole, site.servers)))
    assert any("nearly full" in reason for reason in refused)


async def test_a_cluster_older_than_2_10_is_refused(site):
    await site.servers[0].start()
    async with open_bus(site.settings) as bus:
        bus.connection._current_server.server_version = "2.9.10"
        with pytest.raises(routebook.Refused, match=r"use 2\.10 or later"):
            await declare(bus, 1)


async def test_a_replicated_log_is_archived_beside_traffic(site, open_rig, monkeypatch):
    monkeypatch.setattr(trimming, "_SPARE_IN_A_CLUSTER", 2)
    await site.start_servers()
    desk = Desk(await open_rig(site.settings.url))
    await desk.start()
    await retry_forever(lambda: desk.book.apply(desk.rig.config("[storage]\nreplicas = 3")))
    await desk.rig.dispatcher()
    await desk.ask("a", "b")
    report, _ = await asyncio.gather(desk.archive(), desk.ask("c", "d"))
    await desk.ask("e")

    async def is_trimmed():  # a run leaves the log alone while a replica lags
        await desk.archive()
        return (await desk.stored(desk.bus.names.log_stream))["first_seq"] >= report.position - 1

    await eventually(is_trimmed)
    await desk.assert_sound(decisions=5)
