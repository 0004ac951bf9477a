"""Examples are content: the matcher learns from them, and they can be removed from the disk."""

import asyncio
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import routebook
from routebook.matching.matcher import Matcher
from routebook.matching.models import Models
from routebook.replay.export import export
from routebook.replay.recompute import replay
from routebook.replay.sources import LiveLog, open_file
from routebook.replay.verify import verify
from routebook.routing.state import encode_state
from routebook.schemas import limits
from routebook.schemas.agents import Agent
from routebook.services.coordinator.control.learning import Learning
from routebook.services.local_server import local_server
from routebook.store.states import load_state
from tests.services.coordinator.test_erasure import files_holding
from tests.support.llm import pick
from tests.support.rig import REFUND
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[3]
ZEBRA = "my zebra escaped from the paddock"
LLAMA = "the llama spits at visitors"
CONFIGURED = f'examples = ["{ZEBRA}"]\n'
WITH_MODEL = '[matcher]\nmodel = "default"\n'


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
async def rig(data, open_rig):
    with local_server(data) as server:
        yield await open_rig(server.url)


async def agent_for(rig, text):
    return (await rig.book.preview(text)).decision.selected_agent


async def counts(rig):
    return {each.source: each.examples for each in (await rig.book.examples()).sources}


async def stored_vectors(rig):
    return await rig.messages(rig.names.example_stream, rig.names.examples("*.*.vectors"))


def asking(llm):
    llm.anthropic.text = pick("routebook://billing")
    return f'[routes.default]\ntiebreaker = {{ base_url = "{llm.url}" }}\n'


async def test_no_example_is_in_the_log_or_the_state_and_each_can_be_removed(rig, data, tmp_path):
    await rig.coordinator(CONFIGURED)
    assert await agent_for(rig, LLAMA) is None
    await rig.book.learn([(LLAMA, "billing"), ("an okapi hides", "billing")], source="zoo")
    assert [await agent_for(rig, text) for text in (ZEBRA, LLAMA)] == ["billing", "billing"]
    assert await counts(rig) == {"configuration": 1, "zoo": 2}
    assert (await rig.book.config())["agents"]["billing"]["examples"] == [ZEBRA]

    await export(LiveLog(rig.bus), tmp_path / "audit.jsonl")
    public = (tmp_path / "audit.jsonl").read_bytes() + encode_state(await load_state(rig.bus))
    assert b"zebra" not in public
    assert b"llama" not in public
    assert all(files_holding(data, word) for word in ("zebra", "llama", "okapi"))

    assert (await rig.book.forget(texts=[LLAMA])).removed == 1
    assert (files_holding(data, "llama"), await agent_for(rig, LLAMA)) == ([], None)
    assert await agent_for(rig, "an okapi hides") == "billing"
    assert (await rig.book.forget("zoo")).removed == 1
    await rig.book.add_agent("billing", cost_class="low")
    assert await agent_for(rig, ZEBRA) == "billing"
    await rig.book.add_agent("billing", examples=[])
    assert (files_holding(data, "okapi"), files_holding(data, "zebra")) == ([], [])
    assert (await agent_for(rig, ZEBRA), await counts(rig)) == (None, {})


async def test_a_row_of_two_imports_stays_until_both_are_forgotten(rig):
    await rig.coordinator()
    await rig.book.learn([(LLAMA, "billing")], source="january")
    for added in (1, 0):
        learned = await rig.book.learn([(LLAMA, "billing"), (ZEBRA, "billing")], source="all")
        assert (learned.added, await counts(rig)) == (added, {"january": 1, "all": 2})
    await rig.book.forget("january")
    assert await agent_for(rig, LLAMA) == "billing"
    await rig.book.forget("all")
    assert await agent_for(rig, LLAMA) is None


async def test_later_feedback_removes_the_example_that_it_contradicts(rig):
    await rig.coordinator()
    await rig.book.add_agent("zoo", url=rig.agent.url)
    task_id = (await rig.book.ask(LLAMA)).task_id
    await rig.book.feedback(task_id, "zoo", teach=True)
    await rig.book.feedback(task_id, "zoo")
    assert await counts(rig) == {"feedback": 1}
    await rig.book.feedback(task_id, "billing")
    assert (await counts(rig), await agent_for(rig, LLAMA)) == ({}, None)


@pytest.mark.parametrize("lines", [2, 200])
async def test_a_taught_example_is_forgotten_by_its_text_with_other_line_ends(rig, lines):
    await rig.coordinator()
    await rig.book.ask("\r\n".join([LLAMA] * lines), id="taught")
    await rig.book.feedback("taught", "billing", teach=True)
    assert (await rig.book.forget(texts=["\n".join([ZEBRA] * lines)])).removed == 0
    assert (await rig.book.forget(texts=["\n".join([LLAMA] * lines)])).removed == 1


async def test_an_export_with_content_has_the_examples_and_is_matched_again(rig, tmp_path):
    await rig.coordinator(CONFIGURED)
    await rig.dispatcher()
    await rig.book.learn([(LLAMA, "billing")])
    await rig.book.ask("a llama")
    await export(LiveLog(rig.bus), path := tmp_path / "audit.jsonl", with_content=True)
    with open_file(path) as file:
        assert (await replay(file, rematch=True)).rematch.same == 1
    with open_file(path) as file:
        assert (await verify(file)).problems == []
    subprocess.run([sys.executable, "examples/verify_audit.py", path], check=True, cwd=ROOT)

    path.write_bytes(path.read_bytes().replace(b"spits", b"bites"))
    with open_file(path) as file:
        assert "examples does not match" in str((await verify(file)).problems)


async def test_an_import_is_whole_or_refused_and_adds_nothing_the_second_time(rig, monkeypatch):
    monkeypatch.setattr(limits, "IMPORTED_EXAMPLES", 2)
    await rig.coordinator()
    with pytest.raises(routebook.InvalidInput, match='row 2: no agent is named "biling"'):
        await rig.book.learn([(ZEBRA, "billing"), (LLAMA, "biling")])
    rows = [(ZEBRA, "billing"), (LLAMA, None)]
    first, second = await rig.book.learn(rows), await rig.book.learn(rows, source="copy")
    assert (first.added, second.added, second.known) == (2, 0, 2)
    with pytest.raises(routebook.Refused, match="that would be 3 examples"):
        await rig.book.learn([("an okapi hides", "billing")])
    with pytest.raises(routebook.NotFound, match="no examples came from 'pyton'"):
        await rig.book.forget("pyton")
    assert await counts(rig) == {"python": 2}


async def test_the_llms_choice_is_learned_and_erased_with_its_task(rig, data, llm):
    await rig.coordinator(asking(llm))
    await rig.dispatcher()
    assert (await rig.book.ask(ZEBRA, id="asked")).agent == "billing"
    await eventually(lambda: agent_for(rig, ZEBRA))
    await eventually(lambda: rig.messages(rig.names.example_stream))
    assert await counts(rig) == {"llm": 1}

    await rig.book.erase("asked")
    assert (files_holding(data, "zebra"), await agent_for(rig, ZEBRA)) == ([], None)
    assert (await rig.book.replay()).diverged == 0


async def test_retention_erases_a_tasks_example_says_so_and_leaves_imports(rig, data, llm):
    await rig.coordinator(asking(llm) + '[storage]\ncontent_retention = "200ms"\n')
    await rig.dispatcher()
    await rig.book.learn([(LLAMA, "billing")])
    await rig.book.ask(ZEBRA)

    async def has_expired():
        return (await rig.book.examples()).expired == 1 and not files_holding(data, "zebra")

    await eventually(has_expired)
    assert (await counts(rig), await agent_for(rig, LLAMA)) == ({"python": 1}, "billing")


async def test_a_restart_reads_the_vectors_and_forgetting_overwrites_them(rig, monkeypatch):
    first = await rig.coordinator(WITH_MODEL)
    await rig.book.learn([(ZEBRA, "billing"), (LLAMA, "billing")])
    before = (await rig.book.preview("a striped horse got out")).text_fits
    await eventually(lambda: stored_vectors(rig))
    await first.crash()

    embed, unread = Models.with_vectors, []

    def watched(models, examples):
        unread.extend(each.text for each in examples if not each.vectors)
        return embed(models, examples)

    monkeypatch.setattr(Models, "with_vectors", watched)
    await rig.coordinator(WITH_MODEL)
    await rig.book.learn([(ZEBRA, "billing")])  # waits for the fit
    assert (await rig.book.preview("a striped horse got out")).text_fits == before
    assert unread == []
    await rig.book.forget("python")
    assert await rig.messages(rig.names.example_stream) == []


async def test_tasks_are_routed_while_a_fit_is_under_way(rig, monkeypatch):
    await rig.coordinator()
    await rig.dispatcher()
    began, may_end, fit = threading.Event(), threading.Event(), Matcher.__init__

    def slowly(*arguments):
        began.set()
        may_end.wait()
        fit(*arguments)

    monkeypatch.setattr(Matcher, "__init__", slowly)
    learning = asyncio.create_task(rig.book.learn([(ZEBRA, "billing")]))
    try:
        await eventually(began.is_set)
        assert (await rig.book.ask(REFUND)).status == "completed"
        assert (await rig.book.examples()).learning
    finally:
        may_end.set()
    await learning
    assert await agent_for(rig, ZEBRA) == "billing"


async def test_examples_that_an_old_log_holds_as_text_become_content(rig, data, monkeypatch):
    with monkeypatch.context() as old:
        old.setattr(Agent, "without_text", lambda agent: agent)
        old.setattr(Learning, "_put", lambda *_: asyncio.sleep(0))
        first = await rig.coordinator(CONFIGURED)
        await rig.dispatcher()
        assert (await rig.book.ask(ZEBRA)).agent == "billing"
        await first.crash()
    assert b"zebra" in encode_state(await load_state(rig.bus))

    await rig.coordinator(CONFIGURED)
    assert b"zebra" not in encode_state(await load_state(rig.bus))
    assert (await rig.book.ask(ZEBRA)).agent == "billing"
    assert ZEBRA in json.dumps(await rig.book.config())
    report = await rig.book.replay(rematch=True)
    assert (report.diverged, report.rematch.same) == (0, 2)


async def test_lost_examples_are_reported_and_can_be_imported_again(rig):
    first = await rig.coordinator()
    await rig.book.learn([(ZEBRA, "billing")])
    await first.crash()
    await rig.bus.api(f"STREAM.DELETE.{rig.names.example_stream}")
    await rig.coordinator()
    assert [each.lost for each in (await rig.book.examples()).sources] == [1]
    assert (await rig.book.learn([(ZEBRA, "billing")])).added == 1
    assert await agent_for(rig, ZEBRA) == "billing"
