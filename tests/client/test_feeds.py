import asyncio
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

import routebook
from routebook.broker import consumer
from tests.support.waiting import eventually


async def ids(feed):
    return [item.task_id async for item in feed]


@pytest.mark.parametrize("durable", [None, "reader"])
async def test_results_come_whole_in_order_and_without_the_erased(book, desk, durable):
    await desk.store("a")
    await desk.store("gone", status="erased")
    await desk.bus.publish(desk.bus.names.results("junk"), b"\xff", {"Status": "408"})
    await desk.store("large", text="x" * 2**21)
    feed = book.results(durable, count=3)
    assert (await anext(feed)).task_id == "a"
    assert (await anext(feed)).text == "x" * 2**21
    rest = asyncio.create_task(ids(feed))
    await desk.store("new")
    assert await rest == ["new"]


@pytest.mark.parametrize("durable", [None, "reader"])
async def test_since_leaves_out_what_came_before(book, desk, durable):
    await desk.store("old")
    moment = datetime.now(UTC) + timedelta(milliseconds=1)
    await eventually(lambda: datetime.now(UTC) > moment)
    await desk.store("new")
    assert await ids(book.results(durable, since=moment, count=1)) == ["new"]
    assert await ids(book.results(since=timedelta(days=99_999), count=1)) == ["old"]


async def test_a_durable_reader_goes_on_from_its_unfinished_result(desk, nats_url, namespace):
    names = [f"t{number}" for number in range(150)]
    await desk.store(*names)
    async with routebook.connect(nats_url, namespace=namespace) as book:
        assert await ids(book.results("reader", count=70)) == names[:70]
    async with routebook.connect(nats_url, namespace=namespace) as book:
        async for result in book.results("reader"):
            if result.task_id == "t80":
                break
    async with routebook.connect(nats_url, namespace=namespace) as book:
        assert await ids(book.results("reader", count=70)) == names[80:]


async def test_leaving_with_a_request_open_keeps_the_order(book, desk):
    await desk.store("a", "b")
    assert await ids(book.results("reader", count=1)) == ["a"]
    await desk.store("c")
    assert await ids(book.results("reader", count=2)) == ["b", "c"]


async def test_a_loop_that_follows_a_break_starts_where_that_one_stopped(book, desk):
    await desk.store("a", "b")
    async for _ in book.results("reader"):
        await desk.store(*map(str, range(70)))
        break
    assert await ids(book.results("reader", count=3)) == ["a", "b", "0"]


async def test_a_slow_reader_gets_nothing_twice(book, desk, monkeypatch):
    monkeypatch.setattr(consumer, "_ACK_WAIT_S", 2)
    monkeypatch.setattr(consumer, "_IN_PROGRESS_S", 0.05)
    await desk.store("a")
    slow = book.results("shared")
    assert (await anext(slow)).task_id == "a"
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(book.results("shared")), 2.5)
    await slow.aclose()


async def test_decisions_are_selected_by_route(book, desk):
    for route in ("default", "urgent"):
        decision = msgspec.json.encode(routebook.Decision(task_id=route, route=route))
        await desk.bus.publish(desk.bus.names.decisions(route), decision)
    assert await ids(book.decisions(count=2)) == ["default", "urgent"]
    assert await ids(book.decisions("audit", route="urgent", count=1)) == ["urgent"]
    with pytest.raises(routebook.InvalidInput, match="another route"):
        await anext(book.decisions("audit"))
    with pytest.raises(routebook.InvalidInput, match="durable is"):
        await anext(book.decisions("a.b"))
