"""The roles of deploy/access.conf, on a real server."""

import asyncio
import shutil
from contextlib import aclosing
from datetime import timedelta
from pathlib import Path

import pytest

import routebook
from routebook.broker.bus import Denied
from routebook.broker.connection import NatsSettings, open_bus
from routebook.broker.consumer import scan
from routebook.broker.streams import declare, stream_configs
from routebook.schemas.messages import Result
from routebook.services.local_server import local_server
from routebook.store.results import store_result
from tests.support.waiting import eventually

ACCESS = Path(__file__).parents[2] / "deploy/access.conf"
PRODUCERS = ["producer", "producer-urgent"]
OUTSIDERS = [*PRODUCERS, "reader", "auditor"]
ROLES = ["service", "operator", *OUTSIDERS]
PROTECTED = [
    "routebook.log",
    "routebook.results.forged",
    "routebook.stored.forged",
    "routebook.decisions.default",
    "routebook.notes.forged.refusal",
    "routebook.internal.heartbeats",
    "$O.ROUTEBOOK_SNAPSHOTS.C.forged",
    "$JS.API.STREAM.DELETE.ROUTEBOOK_LOG",
    "$JS.API.STREAM.PURGE.ROUTEBOOK_RESULTS",
    "$JS.API.STREAM.MSG.DELETE.ROUTEBOOK_RESULTS",
]
CHANGES = [f"routebook.control.{verb}" for verb in ("apply", "cancel", "erase", "pause")]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    data = tmp_path_factory.mktemp("access")
    (data / "nats").mkdir()
    shutil.copy(ACCESS, data / "nats")
    with pytest.MonkeyPatch.context() as patch:
        for role in ROLES:
            patch.setenv(f"{role.upper().replace('-', '_')}_PASSWORD", f'"{role} secret"')
        with local_server(data, sync=False, extra_config='include "access.conf"') as server:
            yield server.url


def bus_of(url, role):
    return open_bus(NatsSettings(url, user=role, password=f"{role} secret"))


def client_of(url, role):
    return routebook.connect(url, user=role, password=f"{role} secret")


@pytest.fixture
async def service(url):
    async with bus_of(url, "service") as bus:
        await declare(bus, replicas=1)
        yield bus


async def lengths(bus):
    streams = set(stream_configs(bus.names)) - {bus.names.task_stream}
    return {stream: await bus.last_sequence(stream) for stream in streams}


async def test_nobody_gets_in_without_a_password(url):
    with pytest.raises(routebook.Unreachable, match="credentials"):
        async with routebook.connect(url):
            pass


@pytest.mark.parametrize("role", ["operator", *OUTSIDERS])
async def test_only_services_write(url, service, role):
    async with bus_of(url, role) as bus:
        for subject in PROTECTED + (CHANGES if role in OUTSIDERS else []):
            with pytest.raises(Denied):
                await bus.request(subject, b"{}")


@pytest.mark.parametrize("role", OUTSIDERS)
async def test_the_server_cannot_be_made_to_write_for_an_outsider(url, service, role):
    await store_result(service, Result(task_id="bait", status="completed"))
    before, heard = await lengths(service), []

    async def hear(message):
        heard.append(message.subject)

    allowed = {
        "producer": ["routebook.tasks", "$JS.API.STREAM.MSG.GET.ROUTEBOOK_RESULTS"],
        "producer-urgent": ["routebook.tasks.urgent"],
    }.get(role, ["$JS.API.STREAM.MSG.GET.ROUTEBOOK_RESULTS"])
    async with service.listening("routebook.control.*", hear), bus_of(url, role) as bus:
        await service.connection.flush()
        for subject in allowed:
            for reply in PROTECTED + CHANGES:
                await bus.tell(subject, b'{"seq": 1}', reply=reply)
            await bus.request(subject, b'{"seq": 1}')
        push = {"name": "push", "deliver_subject": "routebook.log", "ack_policy": "none"}
        for path in (
            "CREATE.ROUTEBOOK_RESULTS",
            "CREATE.ROUTEBOOK_RESULTS.push",
            "DURABLE.CREATE.ROUTEBOOK_RESULTS.push",
        ):
            with pytest.raises(Denied):
                await bus.api(
                    f"CONSUMER.{path}", {"stream_name": "ROUTEBOOK_RESULTS", "config": push}
                )
        assert await lengths(service) == before
    assert heard == []


async def test_a_producer_keeps_to_its_route(url, service):
    async with client_of(url, "producer-urgent") as book:
        await book.publish("hurry", route="urgent")
        with pytest.raises(Denied):
            await book.publish("stray")
    async with client_of(url, "producer") as book:
        with pytest.raises(Denied):
            await book.publish("stray", route="urgent")
        with pytest.raises(Denied):
            await book.status()
    assert b"hurry" in (await service.get("ROUTEBOOK_TASKS", ">")).data


@pytest.mark.parametrize("role", [*PRODUCERS, "reader"])
async def test_tasks_and_the_log_are_closed_to(url, service, role):
    async with bus_of(url, role) as bus:
        for stream in ("ROUTEBOOK_TASKS", "ROUTEBOOK_LOG", "ROUTEBOOK_NOTES"):
            with pytest.raises(Denied):
                await bus.get(stream, 1)


async def test_a_producer_gets_a_large_result(url, service):
    async with client_of(url, "producer") as book:
        waiting = asyncio.create_task(book.result("large"))
        await store_result(service, Result(task_id="large", status="completed", text="x" * 2**21))
        assert (await waiting).text == "x" * 2**21


async def test_a_reader_follows_results(url, service):
    async with (
        client_of(url, "reader") as book,
        aclosing(book.results(since=timedelta(minutes=5))) as results,
    ):
        await store_result(service, Result(task_id="followed", status="completed"))
        followed = await anext(each async for each in results if each.task_id == "followed")
    assert followed.status == "completed"


async def test_a_reader_uses_a_durable_that_an_operator_made(url, service):
    for task_id in ("first", "second"):
        await store_result(service, Result(task_id=task_id, status="completed"))
    async with client_of(url, "reader") as book:
        with pytest.raises(Denied):
            await anext(book.results("billing"))
    async with client_of(url, "operator") as book:
        await anext(book.results("billing"))
    async with client_of(url, "reader") as book:
        async for result in book.results("billing"):
            if result.task_id == "second":
                break

    async def acknowledged():
        info = await service.api("CONSUMER.INFO.ROUTEBOOK_RESULTS.billing")
        return info["ack_floor"]["stream_seq"] > 0

    await eventually(acknowledged)


async def test_an_auditor_reads_the_whole_log(url, service):
    written = [b"%d" % number for number in range(40)]
    for data in written:
        await service.publish("routebook.log", data)
    async with bus_of(url, "auditor") as bus:
        assert [m.data async for page in scan(bus, "ROUTEBOOK_LOG") for m in page] == written
