import asyncio
import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from opentelemetry import trace

import routebook
from routebook.broker.connection import NatsSettings, open_bus
from routebook.broker.streams import declare
from routebook.client.outgoing import TaskFields
from routebook.schemas.tasks import parse_task
from routebook.services.local_server import local_server
from tests.client.conftest import Desk
from tests.support.servers import free_port
from tests.support.waiting import eventually

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


async def test_a_task_is_a_string_a_task_a_dict_or_keywords(book, desk):
    given = routebook.Task("two", conversation="c")
    ids = [
        await book.publish("one"),
        await book.publish(given, route="urgent"),
        await book.publish({"text": "three", "id": "a.b *"}),
        await book.publish(text="four", deadline=timedelta(hours=1)),
    ]
    messages = await desk.tasks()
    tasks = [parse_task(message.data) for message in messages]
    assert [task.text for task in tasks] == ["one", "two", "three", "four"]
    assert [task.id for task in tasks] == ids
    assert len(set(ids)) == 4
    assert given.id is None
    assert messages[1].subject.endswith(".tasks.urgent")
    assert tasks[3].deadline > datetime.now(UTC) + timedelta(minutes=50)
    assert not any(message.headers for message in messages)
    assert set(TaskFields.__annotations__) == set(routebook.Task.__struct_fields__)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"trust_domian": "x"}, 'did you mean "trust_domain"'),
        ({"route": "a.b"}, "not a route's name"),
        ({"metadata": object()}, "cannot be written as JSON"),
        ({"conversation": "\ud800"}, "cannot be written as JSON"),
        ({"deadline": datetime(2030, 1, 1)}, "no time zone"),
        ({"context": "x" * 2**20}, "over the limit"),
    ],
)
async def test_a_bad_task_is_never_sent(book, desk, arguments, words):
    with pytest.raises(routebook.InvalidInput, match=words):
        await book.publish("hello", **arguments)
    assert await desk.tasks() == []


async def test_trace_context_travels_in_headers(book, desk):
    await book.publish("a", trace={"Traceparent": TRACEPARENT, "Authorization": "secret"})
    _, trace_id, span_id, _ = TRACEPARENT.split("-")
    span = trace.SpanContext(int(trace_id, 16), int(span_id, 16), False, trace.TraceFlags(1))
    with trace.use_span(trace.NonRecordingSpan(span)):
        await book.publish("b")
    assert [m.headers for m in await desk.tasks()] == [{"traceparent": TRACEPARENT}] * 2


async def test_many_asks_go_out_in_order_and_each_gets_its_own_result(book, desk):
    texts = [f"task {number}" for number in range(1200)]
    asks = asyncio.gather(*map(book.ask, texts))
    messages = await desk.tasks(len(texts))
    assert [parse_task(message.data).text for message in messages] == texts
    await asyncio.gather(*map(desk.answer, reversed(messages)))
    assert [result.text for result in await asks] == texts
    assert len(book._bus.connection._subs) == 1  # only the inbox is left


async def test_a_turn_never_overtakes_one_whose_publish_was_lost(book, desk, monkeypatch):
    async def lose_one(*_):
        monkeypatch.undo()
        raise routebook.Unreachable("lost")

    monkeypatch.setattr(book._bus, "publish", lose_one)
    await asyncio.gather(*(book.publish(text, conversation="c") for text in ("one", "two")))
    assert [parse_task(message.data).text for message in await desk.tasks()] == ["one", "two"]


async def test_a_used_id_gives_the_first_result_or_a_conflict(book, desk):
    asks = asyncio.gather(book.ask("a", id="주문 1"), book.ask("a", id="주문 1"))
    await desk.answer((await desk.tasks(2))[0], text="first")
    assert [result.text for result in await asks] == ["first", "first"]
    assert (await book.ask("a", id="주문 1", deadline=timedelta(1))).text == "first"
    for other in ({"text": "b"}, {"text": "a", "route": "urgent"}):
        with pytest.raises(routebook.IdConflict):
            await book.ask(id="주문 1", **other)


async def test_an_id_that_an_invalid_message_took_is_a_conflict(book, desk):
    await desk.store("taken", status="invalid")
    with pytest.raises(routebook.IdConflict):
        await book.ask("a", id="taken")


async def test_a_late_result_is_fetched_whole(book, desk):
    with pytest.raises(routebook.TimedOut) as caught:
        await book.ask("slow", timeout=0.05)
    task_id = caught.value.task_id
    with pytest.raises(routebook.TimedOut):
        await book.result(task_id, timeout=0)
    numbers = [2**70, Decimal("0.12345678901234567890123"), 0.5]
    await desk.answer(
        (await desk.tasks(1))[0], text="é" * 2**20, metadata=None, message={"n": numbers}
    )
    result = await book.result(task_id)
    assert (result.text, result.message) == ("é" * 2**20, {"n": numbers})


async def test_progress_ends_with_the_task(book, desk):
    heard = []

    async def listen():
        async for progress in book.progress("t"):
            heard.append(progress.text)

    async def speak():
        chunk = {"task_id": "t", "agent": "a", "kind": "chunk", "text": "Hel"}
        await desk.bus.tell(desk.bus.names.progress("t"), json.dumps(chunk).encode())
        return heard

    listener = asyncio.create_task(listen())
    await eventually(speak)
    await desk.store("t")
    await listener
    assert set(heard) == {"Hel"}


async def test_an_unused_namespace_is_named(nats_url, namespace):
    async with routebook.connect(nats_url, namespace=namespace) as book:
        for call in (book.ask("a"), book.result("a"), anext(book.results())):
            with pytest.raises(routebook.Unreachable, match=f"namespace {namespace}"):
                await call


async def test_closing_ends_every_wait(desk, nats_url, namespace):
    async with routebook.connect(nats_url, namespace=namespace) as book:
        ask = asyncio.create_task(book.ask("a"))
        await desk.tasks(1)
    with pytest.raises(routebook.Unreachable, match="closed"):
        await ask


async def test_asks_outlast_a_restart_of_the_server(tmp_path):
    port = free_port()
    settings = NatsSettings(f"nats://127.0.0.1:{port}")
    first = local_server(tmp_path, port=port, sync=False)
    first.__enter__()
    async with routebook.connect(settings.url) as book:
        async with open_bus(settings) as bus:
            await declare(bus, replicas=1)
            before = asyncio.create_task(book.ask("before"))
            [message] = await Desk(bus).tasks(1)
        first.__exit__(None, None, None)
        # The Result is stored where the client cannot hear it.
        with local_server(tmp_path, sync=False) as elsewhere:
            async with open_bus(NatsSettings(elsewhere.url)) as bus:
                await Desk(bus).answer(message)
        during = asyncio.create_task(book.publish("during", id="during"))
        with local_server(tmp_path, port=port, sync=False):
            assert (await before).text == "before"
            assert await during == "during"


USERS = """
authorization { users = [
  { user: admin, password: p }
  { user: producer, password: p, permissions: {
      publish: ["routebook.tasks", "$JS.API.STREAM.MSG.GET.ROUTEBOOK_RESULTS"]
      subscribe: ["_INBOX.>", "routebook.stored.*"] } }
  { user: poller, password: p, permissions: {
      publish: ["routebook.tasks", "$JS.API.STREAM.MSG.GET.ROUTEBOOK_RESULTS"]
      subscribe: ["_INBOX.>"] } }
  { user: writer, password: p, permissions: { publish: "routebook.tasks", subscribe: "_INBOX.>" } }
] }
"""


async def test_a_producer_needs_few_permissions_and_is_told_which_it_lacks(tmp_path):
    with local_server(tmp_path, sync=False, extra_config=USERS) as server:
        async with open_bus(NatsSettings(server.url, user="admin", password="p")) as bus:
            await declare(bus, replicas=1)
            desk = Desk(bus)
            for number, user in enumerate(("producer", "poller"), 1):
                async with routebook.connect(server.url, user=user, password="p") as book:
                    ask = asyncio.create_task(book.ask(user, id=user))
                    await desk.answer((await desk.tasks(number))[-1])
                    assert (await ask).text == user
                    with pytest.raises(routebook.Refused, match=r"routebook\.tasks\.urgent"):
                        await book.publish("a", route="urgent")
                    with pytest.raises(routebook.Refused, match=r"control\.pause"):
                        await book.pause("a")
            async with routebook.connect(server.url, user="writer", password="p") as book:
                assert await book.publish("a", id="w") == "w"
                with pytest.raises(routebook.Refused, match="cannot read Results"):
                    await book.ask("a")


async def test_the_environment_is_read_only_without_a_url(monkeypatch, desk, nats_url, namespace):
    monkeypatch.setenv("NATS_URL", nats_url)
    monkeypatch.setenv("NATS_TOKEN", "secret")
    monkeypatch.setenv("ROUTEBOOK_NAMESPACE", namespace)
    async with routebook.connect() as book:
        await book.publish("a")
    assert len(await desk.tasks()) == 1
    assert routebook.connect(nats_url).settings.token is None


async def test_the_blocking_client_works_inside_a_running_loop(desk, nats_url, namespace):
    await desk.store("a", "b")
    with routebook.connect(nats_url, namespace=namespace) as book:
        assert book.publish("hello", id="c") == "c"
        assert book.result("a").status == "completed"
        assert next(book.results("reader")).task_id == "a"
        with pytest.raises(routebook.TimedOut):
            book.ask("never answered", timeout=0.01)
    with pytest.raises(routebook.Unreachable, match="closed"):
        book.result("a")
    with pytest.raises(routebook.Unreachable):
        routebook.connect(f"nats://127.0.0.1:{free_port()}").blocking()


def test_both_clients_have_the_same_methods():
    def public(client):
        return {name for name in dir(client) if not name.startswith("_")} - {"close", "aclose"}

    assert public(routebook.BlockingClient) == public(routebook.Client)


def test_public_names_load_on_first_use():
    assert all(getattr(routebook, name).__name__ == name for name in routebook.__all__)
    code = "import routebook, sys; print('msgspec' in sys.modules or 'nats' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False\n"
