"""One `routebook up` with a server of its own: killed, backed up and restored."""

import asyncio
import shutil

import pytest

from bench.faults.invariants import check
from bench.faults.load import Load
from bench.faults.site import Site
from routebook.client.asynchronous import open_client
from tests.support.system import run_routebook

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path, nodes=0, copies=0) as site:
        yield site


async def test_kill_9_under_load_loses_and_doubles_nothing(site, tmp_path):
    up = site.add_whole_up(tmp_path / "data")
    await site.start()
    async with open_client(site.settings) as book:
        load = Load(book)
        sending = asyncio.create_task(load.send_mix(400, per_s=400))
        await book.result("task-100")
        up.kill()
        await up.start()
        await sending
        await load.drained()
    found = await check(site, load)
    splits = sum(count for ending, count in found.endings.items() if ending.startswith("split"))
    assert (dict(found.broken), found.endings.total()) == (
        {},
        400 + 2 * splits,
    )  # two children each


async def test_a_copy_of_the_data_folder_restores_everything(site, tmp_path):
    data, backup, proof = tmp_path / "data", tmp_path / "backup", tmp_path / "checkpoint.json"
    up = site.add_whole_up(data)
    await site.start()
    async with open_client(site.settings) as book:
        load = Load(book)
        done = await load.ask("refunds")
        await book.pause("parcels")
        waiting = await load.send("parcels")
    proof.write_text(run_routebook("checkpoint", "--json", "--nats", site.settings.url).stdout)
    assert await up.stop() == 0
    shutil.copytree(data, backup)
    shutil.rmtree(data)

    keyless = shutil.copytree(backup, tmp_path / "keyless", ignore=shutil.ignore_patterns("keys"))
    refused = run_routebook("up", "--data", keyless, "--port", 0)
    assert refused.returncode and "not those of this log" in refused.stderr

    await site.add_whole_up(shutil.copytree(backup, tmp_path / "restored")).start()
    verified = run_routebook("verify", "--checkpoint", proof, "--nats", site.settings.url)
    assert (verified.returncode, "signed by the trusted key" in verified.stdout) == (0, True)
    async with open_client(site.settings) as load.book:
        await load.book.publish("Please refund my invoice", id=done.task_id)
        await load.book.resume("parcels")
        assert (await load.book.result(waiting)).status == "completed"
        assert await load.book.result(done.task_id) == done
        await load.drained()
    assert not (await check(site, load)).broken
