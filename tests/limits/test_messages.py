"""Whatever a NATS client manages to publish ends in a Result, or is refused by the server."""

import asyncio
import json
from urllib.parse import urlsplit

import msgspec
import pytest

from routebook.broker.bus import StorageFull
from routebook.broker.streams import object_stream
from routebook.schemas.errors import Refused, RoutebookError, TimedOut
from routebook.schemas.limits import KIB, MIB
from routebook.services.local_server import local_server
from routebook.store.snapshots import list_snapshots
from tests.limits.conftest import start
from tests.support.rig import REFUND
from tests.support.waiting import eventually

PLAIN = b"NATS/1.0\r\n\r\n"
ODD_HEADERS = [
    b"N",
    b"NATS/1.0",
    b"NATS/1.0 \xff\xfe\xfd\r\n\r\n",
    b"NATS/1.0 503\r\n\r\n",
    b"NATS/1.0 100 Idle \xff\r\nNats-Last-Consumer: x\r\n\r\n",
    b"NATS/1.0\r\nStatus: 408\r\n\r\n",
    b"NATS/1.0\r\n\xff\xfe: \xfd\r\ntraceparent: \xff\r\n\r\n",
    b"NATS/1.0\r\nno colon\r\n: no name\r\n\r\n",
    b"NATS/1.0\r\ncontent-type: application/x-msgpack\r\nreply_to: a b\r\n\r\n",
    b"NATS/1.0\r\n" + b"a: b\r\n" * 10_000 + b"\r\n",
]
ODD_ROUTES = [b"\xff", b"a\x0cb", b"a\x0bb", b"a\x00b", b"*", b">", b"x" * 3900, b"a.a" * 1300]


async def publish_raw(rig, subject, data, headers=PLAIN, reply=b""):
    """nats-py will not send these, and other clients do."""
    address = urlsplit(rig.settings.url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    sizes = b"%d %d" % (len(headers), len(headers) + len(data))
    writer.write(b'CONNECT {"verbose":false,"headers":true}\r\n')
    writer.write(b"HPUB %b %b %b\r\n%b%b\r\nPING\r\n" % (subject, reply, sizes, headers, data))
    await reader.readuntil(b"PONG\r\n")
    writer.close()


def task(task_id, **fields):
    return json.dumps({"id": task_id, "text": REFUND, **fields}, ensure_ascii=False).encode()


async def test_a_task_runs_whatever_its_headers(running):
    for number, headers in enumerate(ODD_HEADERS):
        await publish_raw(running, running.names.tasks().encode(), task(f"h{number}"), headers)
        result = await running.unless_it_dies(running.book.result(f"h{number}"))
        assert result.status == "completed", headers


async def test_a_task_on_an_odd_subject_is_invalid(running):
    for number, route in enumerate(ODD_ROUTES):
        await publish_raw(running, running.names.tasks("").encode() + route, task(f"s{number}"))
        result = await running.unless_it_dies(running.book.result(f"s{number}"))
        assert (result.status, result.error.code) == ("invalid", "unknown_route"), route
        assert len(result.route) <= 100
    await running.still_works()


async def test_odd_headers_and_reply_subjects_leave_the_leader_answering(running):
    names = running.names
    replies = [b"\xff", b"a\x0cb", b"a..b", b"*", b"\xff" * 2000, b"r" * 4000]
    for subject in (names.control("status"), names.heartbeats, names.leader):
        for headers in ODD_HEADERS:
            await publish_raw(running, subject.encode(), b"", headers, b"_INBOX.nobody")
        for reply in replies:
            await publish_raw(running, subject.encode(), b"", reply=reply)
    await running.still_works()
    assert (await running.book.replay()).matched == 1


async def test_jetstream_headers_refuse_a_task_or_leave_it_alone(running):
    stored = []
    for name, value in [
        ("Nats-Msg-Id", "once"),
        ("Nats-Expected-Stream", "OTHER"),
        ("Nats-Expected-Last-Sequence", "999"),
        ("Nats-Expected-Last-Subject-Sequence", "0"),
        ("Nats-Rollup", "all"),
        ("Nats-Rollup", "sub"),
        ("Nats-TTL", "1s"),
    ]:
        try:
            data = task(f"{name}-{value}")
            await running.bus.publish(running.names.tasks(), data, {name: value})
            stored.append(f"{name}-{value}")
        except RoutebookError:
            assert name != "Nats-Msg-Id"
    for task_id in stored:
        assert (await running.unless_it_dies(running.book.result(task_id))).status == "completed"
    assert len(await running.messages(running.names.task_stream)) == len(stored)


async def test_a_roomy_server_still_refuses_a_task_past_the_limit(open_rig, tmp_path):
    with local_server(tmp_path / "data", sync=False, extra_config="max_payload: 8MB") as server:
        rig = await start(await open_rig(server.url))
        with pytest.raises(StorageFull):
            await rig.bus.publish(rig.names.tasks(), task("large", context="x" * MIB))
        await rig.bus.publish(rig.names.tasks(), task("fits", metadata="x" * (MIB - KIB)))
        result = await rig.unless_it_dies(rig.book.result("fits"))
        assert (result.status, len(result.metadata)) == ("completed", MIB - KIB)
        await rig.stack.aclose()


@pytest.mark.parametrize("junk", [b"", b"\xff", b"{}", b'{"task_id":"other","status":"failed"}'])
async def test_junk_in_the_place_of_a_result_holds_up_no_task(running, junk):
    await running.bus.publish(running.names.results("mine"), junk)
    await running.bus.publish(running.names.tasks(), task("mine", conversation="c"))
    later = await running.unless_it_dies(running.book.ask(REFUND, conversation="c"))
    assert later.status == (await running.book.result("mine")).status == "completed"
    await running.bus.publish(running.names.results("mine"), junk)
    erased = await running.unless_it_dies(running.book.erase(conversation="c"))
    assert "mine" in erased.task_ids
    [left] = await running.messages(running.names.result_stream, running.names.results("mine"))
    assert msgspec.json.decode(left.data)["status"] == "erased"


@pytest.mark.parametrize("junk", [b"\xff", b"{}", b'{"task_id":"other","status":"failed"}'])
async def test_junk_is_not_taken_for_the_result_of_an_open_task(running, junk):
    book = running.book
    await book.pause((await book.agents())[0].name)
    await running.bus.publish(running.names.results("mine"), junk)
    await book.publish(REFUND, id="mine")
    for timeout in (0, 0.05):
        with pytest.raises(TimedOut):
            await book.result("mine", timeout=timeout)
    with pytest.raises(Refused, match="still open"):
        await running.unless_it_dies(book.erase("mine"))
    await book.resume((await book.agents())[0].name)
    assert (await running.unless_it_dies(book.result("mine"))).status == "completed"
    await running.bus.publish(running.names.results("mine"), junk)
    assert (await book.result("mine", timeout=0)).status == "completed"


async def test_odd_ids_and_deadlines_go_all_the_way(running):
    book = running.book
    for task_id in ("\x00", "a\r\nb", "..", " ", "*", ">", "=", "\U0010ffff" * 200, "\x1b[2J"):
        result = await running.unless_it_dies(book.ask(REFUND, id=task_id))
        assert (result.task_id, result.status) == (task_id, "completed")
        assert (await book.cancel(task_id)).outcome == "already_finished"
        await book.feedback(task_id, "billing", teach=True, rerun=True)
        assert (await book.result(await book.retry(task_id))).status == "completed"
        erased = (await book.erase(task_id)).task_ids
        assert (erased[0], len(erased)) == (task_id, 3)  # with its rerun and its retry
        assert (await book.replay(task_id)).matched == 1
    for deadline, status in [
        ("0001-01-01T00:00:00Z", "expired"),
        ("0001-01-01T00:00:00+01:00", "invalid"),
        ("1970-01-01T00:00:00Z", "expired"),
        ("9999-12-31T23:59:59.999999Z", "completed"),
        ("9999-12-31T23:59:59-01:00", "invalid"),
    ]:
        await running.bus.publish(running.names.tasks(), task(deadline, deadline=deadline))
        assert (await running.unless_it_dies(book.result(deadline))).status == status
        await book.explain(deadline)


async def test_a_coordinator_starts_after_another_client_has_tidied_the_snapshots(rig):
    leader = await rig.coordinator(snapshot_every_events=1)
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="used")

    async def stored_snapshots():
        return await list_snapshots(rig.bus)

    await eventually(stored_snapshots)
    await leader.crash()
    # A bucket that the released version made allows this, and a client needs it to delete.
    stream = object_stream(rig.names.snapshot_bucket)
    config = (await rig.bus.info(stream))["config"] | {"allow_rollup_hdrs": True}
    await rig.bus.api(f"STREAM.UPDATE.{stream}", config)
    store = await rig.bus.connection.jetstream().object_store(rig.names.snapshot_bucket)
    for snapshot in await stored_snapshots():
        await store.delete(snapshot.name)
    for name in ("README", "state.txt"):
        await store.put(name, b"not ours")
    await rig.coordinator()
    assert (await rig.book.cancel("used")).outcome == "already_finished"
