import asyncio
import cProfile
import json

import pytest

import routebook
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.schemas import events
from routebook.services.local_server import local_server
from routebook.store.results import store_result
from tests.support.rig import REFUND
from tests.support.scripted_agent import decline, keep_working, replying
from tests.support.waiting import eventually

MARKER = "zebra-marker-7431"


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def server(data):
    with local_server(data) as server:
        yield server


@pytest.fixture
async def rig(server, open_rig):
    return await open_rig(server.url)


def files_holding(data, marker=MARKER):
    found = []
    for path in data.rglob("*"):
        try:
            if marker.encode() in path.read_bytes():
                found.append(str(path.relative_to(data)))
        except (IsADirectoryError, FileNotFoundError):
            continue
    return found


async def assert_still_sound(rig, decisions):
    report = await rig.book.replay()
    assert (report.checked, report.diverged) == (decisions, 0)
    assert (await verify(LiveLog(rig.bus))).problems == []


class Chatty(routebook.CoordinatorStrategy):
    async def decide(self, task, top_candidates, threshold, tiebreaker_model, context):
        return routebook.Decision(selected_uri=top_candidates[0].uri, reasoning=f"As {MARKER} said")


@pytest.mark.parametrize(
    "script",
    [
        replying(lambda call: MARKER),
        replying(lambda call: MARKER * 100_000),
        replying(lambda call: call.task("failed", said=MARKER)),
        replying(lambda call: call.task("rejected", said=MARKER * 100_000)),
    ],
    ids=["answer", "large answer", "error", "large refusal"],
)
async def test_an_erased_task_is_nowhere_on_disk_and_still_replays(rig, data, script):
    strategies = routebook.StrategyServer(rig.settings.url, namespace=rig.settings.namespace)
    strategies.register("chatty", Chatty())
    await rig.stack.enter_async_context(strategies)
    await rig.coordinator('[routes.default]\nstrategy = "chatty"')
    await rig.dispatcher()
    await rig.book.ask(f"{REFUND} kept-before")
    rig.agent.script = script
    task = {
        "id": "secret/1",
        "text": f"{REFUND} {MARKER}",
        "parts": [{"data": {MARKER: MARKER}}],
        "preferred_skills": [MARKER],
        "context": {"preferred_reasoning_modes": [MARKER], "note": MARKER},
        "conversation": MARKER,
        "metadata": {MARKER: MARKER},
    }
    for _ in range(2):
        await rig.bus.publish(rig.names.tasks(), json.dumps(task).encode(), {"Note": MARKER})
    await rig.book.result("secret/1")
    await rig.book.feedback("secret/1", "billing", teach=True)
    assert not any(MARKER.encode() in m.data for m in await rig.messages(rig.names.log_stream))
    assert files_holding(data)

    await rig.book.erase("secret/1")
    # The other task's Decision quotes the strategy too, so it is erased by its own id.
    assert files_holding(data, "kept-before")
    await rig.book.erase((await rig.events(events.Received))[0].task)

    assert files_holding(data) == []
    assert (await rig.book.result("secret/1")).status == "erased"
    await assert_still_sound(rig, decisions=2)


@pytest.mark.parametrize(
    "fields",
    [
        {"text": MARKER, "agent": MARKER},
        {"text": MARKER, "required_skills": [MARKER], "trust_domain": MARKER},
        {"text": "x", MARKER: 1},
    ],
)
async def test_a_task_that_went_nowhere_is_erased_as_well(rig, data, fields):
    await rig.coordinator()
    await rig.bus.publish(rig.names.tasks(), json.dumps({"id": "lost", **fields}).encode())
    assert (await rig.book.result("lost")).status in ("unroutable", "invalid")
    await rig.book.erase("lost")
    assert files_holding(data) == []


async def test_a_conversation_is_erased_with_all_its_turns_and_no_others(rig, data):
    await rig.coordinator()
    await rig.dispatcher()
    for turn in ("one", "other", "two"):
        name = "kept" if turn == "other" else MARKER
        await rig.book.ask(f"{REFUND} {name}", id=turn, conversation=name)
    assert (await rig.book.erase(conversation=MARKER)).task_ids == ["one", "two"]
    assert files_holding(data) == []
    assert (await rig.book.result("other")).text == f"{REFUND} kept"
    with pytest.raises(routebook.NotFound):
        await rig.book.erase(conversation="never held")


async def test_the_work_of_erasing_a_conversation_is_linear_in_its_turns(open_rig, nats_url):
    rig = await open_rig(nats_url)
    await rig.coordinator()

    async def calls_for_each(turns):
        """Count function calls, which other work on the machine does not change as it does time."""
        name = f"of {turns}"
        sends = (rig.book.publish("x", agent="nobody", conversation=name) for _ in range(turns))
        await asyncio.gather(*map(rig.book.result, await asyncio.gather(*sends)))
        with cProfile.Profile() as profile:
            assert len((await rig.book.erase(conversation=name)).task_ids) == turns
        return sum(entry.callcount for entry in profile.getstats()) / turns

    few, many = await calls_for_each(20), await calls_for_each(200)
    assert many < 1.1 * few


async def test_a_conversation_takes_its_invalid_turns_with_it(rig, data):
    await rig.coordinator()
    for task_id, route, fields in [
        ("mistyped", None, {"conversation": "c", "txet": MARKER}),
        ("other", None, {"conversation": "d", "txet": "kept"}),
        ("no-route", "nowhere", {"conversation": "c", "text": MARKER}),
    ]:
        subject = rig.names.tasks(route) if route else rig.names.tasks()
        await rig.bus.publish(subject, json.dumps({"id": task_id, **fields}).encode())
        assert (await rig.book.result(task_id)).status == "invalid"
    assert (await rig.book.erase(conversation="c")).task_ids == ["mistyped", "no-route"]
    assert files_holding(data) == []


async def test_an_open_task_is_not_erased(rig):
    await rig.coordinator()
    await rig.dispatcher()
    rig.agent.script = keep_working
    task_id = await rig.book.publish(REFUND)
    with pytest.raises(routebook.Refused, match="still open"):
        await rig.book.erase(task_id)


async def test_a_late_writer_cannot_bring_a_result_back(rig, data):
    await rig.coordinator()
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="gone")
    await rig.book.erase("gone")
    await store_result(
        rig.bus, routebook.Result(task_id="gone", status="completed", text=MARKER * 100_000)
    )
    assert (await rig.book.result("gone")).status == "erased"
    assert files_holding(data) == []


async def test_content_ages_out_across_a_restart_but_never_while_its_task_is_open(rig, data):
    leader = await rig.coordinator()
    await rig.dispatcher()
    rig.agent.script = keep_working
    await rig.book.publish(f"{REFUND} still-open", id="open")
    await eventually(lambda: rig.agent.sends)
    rig.agent.script = decline
    await rig.book.ask(f"{REFUND} {MARKER}", id="old")
    await leader.crash()
    await rig.coordinator('[storage]\ncontent_retention = "1s"')
    await rig.book.publish(f"{REFUND} {MARKER}", id="old")

    async def both_wiped():
        return len(await rig.events(events.Wiped)) == 2

    await eventually(both_wiped)
    assert files_holding(data) == []
    assert files_holding(data, "still-open")
    rig.agent.finish(rig.agent.sends[0].task_id, "done")
    await eventually(lambda: not files_holding(data, "still-open"))
    await assert_still_sound(rig, decisions=2)


async def test_an_erased_task_that_is_sent_again_is_wiped_again(rig, data):
    leader = await rig.coordinator()
    await rig.book.ask(MARKER, id="gone")
    await rig.book.erase("gone")
    for restarts in (False, True):
        if restarts:
            await leader.crash()
        for _ in range(3):
            await rig.bus.publish(
                rig.names.tasks(), json.dumps({"id": "gone", "text": MARKER}).encode()
            )
        if restarts:
            await rig.coordinator()
        await eventually(lambda: not files_holding(data))
    assert (await rig.book.result("gone")).status == "erased"
    await assert_still_sound(rig, decisions=1)


async def test_retries_and_reruns_are_erased_with_their_original_and_no_others(rig, data):
    await rig.coordinator(f'[agents.old]\nurl = "{rig.agent.url}"')
    await rig.dispatcher()
    original = "x" * 190  # so long that its copies' ids begin like those of `neighbour`
    await rig.book.ask(f"{REFUND} {MARKER}", id=original)
    neighbour = (await rig.book.ask(f"{REFUND} kept", id=f"{original}y")).task_id

    async def ended(task_id):
        return (await rig.book.result(task_id)).task_id

    retry = await ended(await rig.book.retry(original))
    rerun = await ended((await rig.book.feedback(retry, "old", rerun=True)).rerun_id)
    retry_of_rerun = await ended(await rig.book.retry(rerun))
    others = [neighbour, await ended(await rig.book.retry(neighbour))]
    others.append((await rig.book.ask(REFUND, id=retry[:-10] + "0123456789")).task_id)
    await rig.book.remove_agent("old")

    assert (await rig.book.erase(original)).task_ids == [original, retry, rerun, retry_of_rerun]
    assert files_holding(data) == []
    assert {(await rig.book.result(each)).status for each in others} == {"completed"}


async def test_a_task_is_not_erased_while_its_retry_is_open(rig):
    await rig.coordinator()
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="first")
    rig.agent.script = keep_working
    retry = await rig.book.retry("first")
    with pytest.raises(routebook.Refused, match=f"'{retry}' is still open"):
        await rig.book.erase("first")
    assert (await rig.book.result("first")).status == "completed"
