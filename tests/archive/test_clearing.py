import re
from contextlib import suppress

import pytest

from routebook.broker.consumer import each_message
from routebook.broker.streams import declare
from routebook.services.local_server import local_server
from routebook.store.archive import clearing
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("last", "kept", "small"),
    [(185, {100}, ()), (95, set(), ()), (210, set(), ()), (208, set(), range(50, 211))],
)
async def test_the_servers_files_hold_only_what_stays(
    open_rig, tmp_path, monkeypatch, last, kept, small
):
    """42 large messages fill one of the server's files. One more comes just before the purge."""
    with local_server(tmp_path / "data") as server:
        bus = (await open_rig(server.url)).bus
        await declare(bus, replicas=1)
        stream, subject = bus.names.note_stream, bus.names.notes("task", "reasoning")
        for sequence in range(1, 211):
            size_bytes = 0 if sequence in small else 200_000 * (1 + 4 * bool(small))
            await bus.publish(subject, f"secret-{sequence}.".encode().ljust(size_bytes))

        async def api(path, *arguments, real=bus.api, **options):
            if path.startswith("STREAM.PURGE"):
                await bus.publish(subject, b"secret-211.")
            return await real(path, *arguments, **options)

        monkeypatch.setattr(bus, "api", api)
        await clearing._delete_remains(bus, await clearing._purge_front(bus, stream, last, kept))

        staying = kept | set(range(last + 1, 212))
        assert {each.sequence async for each in each_message(bus, stream)} == staying

        async def is_rest_gone():
            with suppress(FileNotFoundError):  # the server deletes purged files in the background
                stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.blk"))
                return set(map(int, re.findall(rb"secret-(\d+)\.", stored))) == staying

        await eventually(is_rest_gone)


async def test_a_long_stream_in_which_nothing_stays_is_freed_without_overwriting(
    open_rig, tmp_path
):
    with local_server(tmp_path / "data", sync=False) as server:
        bus = (await open_rig(server.url)).bus
        await declare(bus, replicas=1)
        for _ in range(300):
            await bus.publish(bus.names.notes("task", "reasoning"), b"secret")
        remains = await clearing._purge_front(bus, bus.names.note_stream, 300, set())
        assert not (remains.far or remains.near)

        def is_gone():
            with suppress(FileNotFoundError):
                return not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*.blk"))

        await eventually(is_gone)
