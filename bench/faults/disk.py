"""Fills the disk under `routebook up`: slowly with tasks, and then at a stroke with another file.

uv run python -m bench.faults.disk FOLDER

FOLDER is an empty file system of 100 MiB at most, such as from `mount -t tmpfs -o size=64m`.
"""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import uvloop

import routebook
from bench.faults.invariants import check
from bench.faults.load import Load
from bench.faults.site import Site
from routebook.client.asynchronous import open_client
from routebook.schemas.limits import KIB, MIB
from tests.support.waiting import eventually

_MOST_BYTES = 100 * MIB


def fill(file, leave_bytes=0):
    with suppress(OSError), file.open("ab", buffering=0) as hog:
        while not leave_bytes or shutil.disk_usage(file.parent).free > leave_bytes:
            hog.write(bytes(4 * KIB))
    os.sync()


async def send_until_refused(load):
    with suppress(routebook.Refused):
        while True:
            await load.send("parcels")
            await asyncio.sleep(0.002)


async def is_accepting(book):
    with suppress(routebook.Unreachable):
        return (await book.status()).accepting
    return False


async def fill_slowly(load, hog):
    fill(hog, leave_bytes=shutil.disk_usage(hog.parent).total // 4)
    await load.book.pause("parcels")
    await send_until_refused(load)
    print(f"refused new tasks with {(await load.book.status()).open_tasks:,} open")
    await load.book.resume("parcels")
    await load.drained()
    print(f"they finished with {shutil.disk_usage(hog.parent).free / MIB:.1f} MiB to spare")
    hog.unlink()
    await eventually(lambda: is_accepting(load.book))


async def fill_at_a_stroke(load, hog, up, with_kill):
    senders = [asyncio.create_task(send_until_refused(load)) for _ in range(8)]
    await asyncio.sleep(1)
    await asyncio.to_thread(fill, hog)
    await asyncio.sleep(5)
    if with_kill:
        up.kill()
        up.launch()
        await eventually(lambda: up.has_ended)
    print(f"on a full disk, up says: {up.output.splitlines()[-1]}")
    hog.unlink()
    if with_kill:
        await up.start()
    await eventually(lambda: is_accepting(load.book))
    for sender in senders:
        sender.cancel()
    await load.ask("parcels")
    await load.drained()


async def run(site, disk, strokes):
    up, hog = site.add_whole_up(disk / "data"), disk / "hog"
    await site.start()
    async with open_client(site.settings) as book:
        load = Load(book)
        await fill_slowly(load, hog)
        for stroke in range(strokes):
            await fill_at_a_stroke(load, hog, up, with_kill=stroke % 2)
    up.kill()
    await up.start()  # so that what is checked comes from the disk
    found = await check(site, load)
    print(f"endings: {dict(found.endings)}; unknown: {dict(found.unknown)}")
    print(f"broken: {dict(found.broken) or 'nothing'}")
    return not found.broken


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--strokes", type=int, default=3)
    options = parser.parse_args()
    disk = options.folder.absolute()
    if not disk.is_mount() or shutil.disk_usage(disk).total > _MOST_BYTES:
        parser.error(f"{disk} would be filled up, so it must be a small file system of its own")
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), nodes=0, copies=0) as site:
        sys.exit(not uvloop.run(run(site, disk, options.strokes)))


if __name__ == "__main__":
    main()
