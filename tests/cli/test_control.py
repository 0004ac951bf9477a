import asyncio
import tomllib
from datetime import timedelta

import pytest

import routebook
from tests.cli.running import run
from tests.support.office import DNS, REFUND
from tests.support.scripted_agent import echo, replying
from tests.support.waiting import eventually

fail = replying(lambda call: call.task("failed"))


async def test_watch_prints_the_past_and_a_durable_goes_on(office):
    await office.book.ask(DNS, id="one")
    await office.book.ask(REFUND, id="two")
    assert "one  → network  (" in (await run("watch", "decisions", "--count", 1)).out
    for task_id in ("one", "two"):
        done = await run("watch", "results", "--durable", "d", "--count", 1, "--json")
        assert [row["task_id"] for row in done.rows] == [task_id]


async def test_apply_previews_adds_and_prunes(office, tmp_path):
    file = tmp_path / "next.toml"
    file.write_text(
        f'[agents.network]\nurl = "{office.network.url}"\n'
        '[routes.urgent]\nmax_wait = "30s"\n[matcher]\nmodel = "none"\n'
    )
    preview = await run("apply", file, "--dry-run", "--prune", "--json")
    assert preview.rows[0]["changes"] == ["removed agent billing", "added route urgent"]
    assert "urgent" not in (await office.book.config())["routes"]

    assert "  added route urgent" in (await run("apply", file, "-m", "why", "--by", "me")).out
    assert "Nothing changed" in (await run("apply", file)).out
    printed = (await run("config")).out
    assert set(tomllib.loads(printed)["agents"]) == {"billing", "network"}

    await run("apply", file, "--prune")
    assert list((await run("config", "--json")).rows[0]["agents"]) == ["network"]
    file.write_text(printed)
    assert (await run("apply", file, "--json")).rows[0]["changes"] == ["added agent billing"]


async def test_agents_and_routes_are_added_from_python(office, tmp_path):
    (card := tmp_path / "card.json").write_text('{"name": "x", "skills": [{"id": "pcap"}]}')
    await office.book.add_agent("capture", office.network.url, card=card, cost_class="low")
    await office.book.add_route("packets", required_skills=["pcap"], weights={"cost_fit": 2})
    result = await office.book.ask("anything", route="packets")
    assert (result.status, result.agent) == ("completed", "capture")
    assert (await office.book.replay(result.task_id)).matched == 1
    with pytest.raises(routebook.InvalidConfig, match="low, medium or high"):
        await office.book.add_agent("x", office.network.url, cost_class="cheap")


async def test_pause_status_cancel_and_resume(office):
    assert (await run("pause", "network")).status == 0
    task_id = await office.book.publish(DNS)

    async def queued():
        return any(agent.queued for agent in await office.book.agents())

    await eventually(queued)
    done = await run("status", "--check")
    assert done.status == 0
    assert "Durability" in done.out
    assert ["network", "paused", "0/16", "1"] in [line.split()[:4] for line in done.out.split("\n")]
    assert (await run("cancel", task_id)).out == f"Canceled {task_id}.\n"
    assert (await office.book.result(task_id)).status == "canceled"
    assert (await run("resume", "network", "--json")).rows == [
        {"agent": "network", "paused": False}
    ]
    assert (await office.book.ask(DNS)).status == "completed"
    for words in (["pause", "nobody"], ["cancel", "nothing"], ["retry", "nothing"]):
        assert (await run(*words)).status == 2


async def test_the_check_fails_without_a_dispatcher(start_system, nats_url, namespace):
    await start_system(only="coordinator")
    done = await run("status", "--check", "--json", "--nats", nats_url, "--namespace", namespace)
    assert (done.status, done.rows[0]["ok"]) == (1, False)
    assert "no dispatcher" in done.rows[0]["problems"][0]


async def test_the_check_fails_without_a_coordinator(nats_url, namespace, monkeypatch):
    monkeypatch.setattr("routebook.broker.requests._TAKEOVER_S", 0)
    done = await run("status", "--check", "--nats", nats_url, "--namespace", namespace)
    assert done.status == 1
    assert "no coordinator" in done.out


async def test_retry_keeps_the_route_and_content_and_drops_a_passed_deadline(office):
    await office.book.add_route("urgent")
    old = await office.book.ask(
        DNS, id="x" * 200, route="urgent", deadline=timedelta(hours=-1), metadata=[2**70]
    )
    assert old.status == "expired"
    [new] = (await run("retry", old.task_id, "--wait", "--json")).rows
    assert (new["status"], new["route"], new["metadata"]) == ("completed", "urgent", [2**70])
    assert await office.book.retry(old.task_id) not in (old.task_id, new["task_id"])


async def test_retrying_by_status_twice_runs_each_task_once_more(office):
    office.network.script = fail
    texts = [f"{DNS} {number}" for number in range(3)]
    await asyncio.gather(*map(office.book.ask, [REFUND, *texts]))
    office.network.script = echo
    await office.book.pause("network")
    words = ("retry", "--status", "failed", "--since", "1h", "--json")
    first, while_open = await run(*words), await run(*words)
    assert len(first.rows) == 3
    assert while_open.rows == first.rows
    await office.book.resume("network")
    await asyncio.gather(*(office.book.result(row["task_id"]) for row in first.rows))
    assert (await run(*words)).rows == []
    assert sorted(office.network.texts) == sorted(texts * 2)
    assert office.billing.texts == [REFUND]


JUNK = {"not JSON": b"\xff", "no Result": b"{}", "too deep": b'{"metadata":' + b"[" * 100_000}


@pytest.mark.parametrize("kind", JUNK)
async def test_junk_among_the_results_stops_neither_a_retry_nor_a_watch(office, bus, kind):
    await bus.publish(bus.names.results("junk"), JUNK[kind])
    office.network.script = fail
    await office.book.ask(DNS, id="one")
    watched = await run("watch", "results", "--count", 1, "--json")
    assert [row["task_id"] for row in watched.rows] == ["one"]
    retried = await run("retry", "--status", "failed", "--since", "1h", "--json")
    assert (retried.status, [row["retry_of"] for row in retried.rows]) == (0, ["one"])


async def test_feedback_reruns_once_at_the_right_agent(office):
    await office.book.ask(DNS, id="t")
    words = ("feedback", "t", "--agent", "billing", "--rerun", "--teach", "--json")
    [noted], [again] = (await run(*words)).rows, (await run(*words)).rows
    assert (noted["wrong"], noted["taught"]) == ("network", True)
    assert again["rerun_id"] == noted["rerun_id"]
    assert (await office.book.result(noted["rerun_id"])).agent == "billing"
    assert office.billing.texts == [DNS]
    assert (await run("feedback", "t", "--agent", "nobody", "--rerun")).status == 2


async def test_erase_names_the_copies_that_it_erased_too(office):
    book = office.book
    await book.ask(DNS, id="one")
    await book.result(retry := await book.retry("one"))
    await book.result(rerun := (await book.feedback(retry, "billing", rerun=True)).rerun_id)
    done = await run("erase", "one")
    assert (done.status, done.out) == (0, f"Erased one\nErased {retry}\nErased {rerun}\n")


async def test_erased_content_is_neither_shown_nor_retried(office):
    await office.book.ask(DNS, id="one")
    await office.book.ask(DNS, id="two", conversation="c")
    await office.book.ask(REFUND, id="kept")
    assert (await run("erase", "one")).out == "Erased one\n"
    [erasure] = (await run("erase", "--conversation", "c", "--json")).rows
    assert (erasure["task_ids"], erasure["open_task_ids"]) == (["two"], [])
    assert (await office.book.ask(DNS, id="one")).status == "erased"
    assert (await anext(office.book.results())).task_id == "kept"
    assert "erased" in (await run("retry", "one")).err


@pytest.mark.parametrize("command", ["remove-agent", "remove_agent"])
async def test_an_agent_is_removed(office, command):
    assert "removed agent network" in (await run(command, "network", "-m", "Retired")).out
    assert [agent.name for agent in await office.book.agents()] == ["billing"]
    assert (await run(command, "network")).status == 2


async def test_archive_says_when_the_log_is_newer_than_the_time(office, tmp_path):
    await office.book.ask(DNS)
    done = await run("archive", tmp_path / "old", "--before", "90d", "--with-content")
    assert done.out == "Nothing was logged before that time, so the archive is empty.\n"


async def test_rematch_does_not_promise_that_an_export_keeps_erased_text(office):
    await office.book.ask(DNS, id="gone")
    await office.book.erase("gone")
    assert "1 had no text: it was erased or dropped" in (await run("replay", "--rematch")).out
