"""Two coordinators, two dispatchers, agents and a server, each a process that the tests share."""

import asyncio
import gzip

import pytest

from bench.faults.archiver import Archiver
from bench.faults.invariants import check
from bench.faults.load import Load
from bench.faults.site import Site
from bench.faults.storm import Plan, Storm
from routebook.client.asynchronous import open_client

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        asyncio.run(site.start())
        yield site


@pytest.fixture(scope="module")
def every_task():
    return Load(None)


@pytest.fixture
async def load(site, every_task):
    async with open_client(site.settings) as every_task.book:
        yield every_task


async def test_a_rolling_restart_ends_no_task_unknown(site, load):
    before = set(load.accepted)
    for child in (*site.dispatchers, *site.coordinators, *site.servers):
        sending = asyncio.create_task(load.send_mix(100, per_s=100))
        await load.ask("network")
        status = await child.stop()
        assert status == 0 or child.kind == "nats"
        await child.start()
        await sending
    results = [await load.book.result(task_id) for task_id in load.accepted.keys() - before]
    assert {result.status for result in results} <= {"completed", "unroutable"}
    await load.drained()
    assert not (await check(site, load)).broken


async def test_a_request_that_a_frozen_leader_took_is_answered_by_the_next(site, load):
    frozen = site.leader
    frozen.freeze()
    try:
        applied = await load.book.add_route("late", description="Added during a takeover")
        assert (applied.outcome, site.leader is frozen) == ("applied", False)
    finally:
        frozen.thaw()
    await frozen.says(r"(?s)leading from.*standing by")
    assert (await load.book.status()).revision == applied.revision


async def test_a_short_storm_breaks_no_invariant(site, load):
    faults = [("kill", target) for target in ("dispatcher", "leader", "nats", "agents")]
    plan = Plan([*faults, ("freeze", "leader")], 900, per_s=60, archives=0, freezes_s=[4])
    found = await Storm(site, load, plan).run()
    assert not found.broken
    assert found.endings["completed"] > found.endings["denied"] > 0
    assert (await load.book.status()).dispatchers >= 2


async def test_the_check_reads_the_archive(tmp_path):
    with Site(tmp_path, copies=1) as site:
        await site.start()
        async with open_client(site.settings) as book:
            archiver = Archiver(site, load := Load(book), age_s=0)
            await load.send_mix(30, per_s=1000)
            await load.drained()
            await archiver.archive()
            await load.drained()
        found = await check(site, load)
        assert (found.broken, found.archived, bool(load.resent)) == ({}, load.count, True)

        # The run after the kill may add a second segment, which has no Result.
        texts = {p: gzip.decompress(p.read_bytes()) for p in site.archive.glob("*.content.gz")}
        [content] = (path for path, text in texts.items() if b'"content":"result"' in text)
        lines = texts[content].splitlines(keepends=True)
        lines.remove(next(line for line in lines if b'"content":"result"' in line))
        content.write_bytes(gzip.compress(b"".join(lines)))
        broken = (await check(site, load)).broken
        assert {"one Result for each task", "the log verifies"} <= broken.keys()
