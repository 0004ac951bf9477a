import shutil
from contextlib import suppress

from routebook.schemas import events
from routebook.schemas.limits import MIB
from routebook.services.local_server import local_server
from tests.support.rig import REFUND
from tests.support.scripted_agent import replying
from tests.support.waiting import eventually


def pretend_disk(monkeypatch, folder, total_bytes):
    """Makes every disk seem to be one of that size which holds only `folder`."""
    real = shutil.disk_usage(folder)

    def usage(_):
        used = 0
        for file in list(folder.rglob("*")):
            with suppress(FileNotFoundError):
                used += file.stat().st_size
        return real._replace(total=total_bytes, used=used, free=max(0, total_bytes - used))

    monkeypatch.setattr(shutil, "disk_usage", usage)


async def test_large_answers_pause_dispatch_until_erasure_makes_room(
    open_rig, tmp_path, monkeypatch
):
    data = tmp_path / "data"
    with local_server(data, sync=False) as server:
        rig = await open_rig(server.url)
        rig.agent.script = replying(lambda call: "x" * 1_500_000)
        pretend_disk(monkeypatch, data, 32 * MIB)
        await rig.coordinator(disk=data)
        ids = [await rig.book.publish(REFUND) for _ in range(12)]
        await rig.dispatcher()

        async def is_paused():
            status = await rig.book.status()
            return not status.accepting and not status.agents[0].in_flight

        await eventually(is_paused)
        finished = [event.task for event in await rig.events(events.Finished)]
        assert len(rig.agent.sends) == len(finished) < len(ids)
        assert shutil.disk_usage(data).free > 2 * MIB
        for task_id in finished:
            await rig.book.erase(task_id)
        await rig.book.status()
        assert (await rig.book.result(ids[len(finished)])).status == "completed"
        await rig.stack.aclose()


def test_the_local_server_spends_its_reserve_to_start_on_a_full_disk(tmp_path, monkeypatch):
    with local_server(tmp_path, sync=False):
        pass
    pretend_disk(monkeypatch, tmp_path, sum(file.stat().st_size for file in tmp_path.rglob("*")))
    assert shutil.disk_usage(tmp_path).free == 0
    with local_server(tmp_path, sync=False) as server:
        assert server.process.poll() is None
