import re

import pytest
from msgspec.structs import replace

from routebook.broker.streams import stream_configs
from routebook.replay.explain import explain
from routebook.replay.history import history
from routebook.replay.recompute import replay
from routebook.replay.sources import LiveLog, open_file
from routebook.replay.verify import verify
from routebook.routing.differences import Edit
from routebook.schemas.control import Apply
from routebook.schemas.errors import NotFound
from routebook.schemas.rules import ONE, Route, Rules, Weights
from routebook.store.keys import Keys
from tests.cli.running import run
from tests.replay.forging import edited, rechained, sealed
from tests.replay.scribe import Scribe
from tests.replay.story import AGENTS, PARCEL, REFUND, WORDS, open_desk
from tests.support.waiting import eventually


async def test_a_plain_decision(source):
    told = await explain(source, "plain")
    assert (told.ok, told.selected_agent, told.status) == (True, "billing", "completed")
    assert told.text == REFUND
    (attempt,) = told.attempts
    assert attempt.decision.revision == 1
    assert [score.agent for score in attempt.decision.scores] == ["billing", "premium"]
    assert {each.agent: each.reason for each in attempt.rejections} == dict.fromkeys(
        ("accounts", "shipping", "shipping-2"), "not_relevant"
    )
    assert attempt.relevant_from == pytest.approx(
        attempt.text_fits["billing"] - Rules().margin / ONE
    )
    events = [step.event for step in told.timeline]
    assert events == ["Received", "Decided", "Dispatched", "Finished", "Duplicated"]


async def test_a_tiebreak(source):
    (attempt,) = (await explain(source, "tie")).attempts
    assert "was shown billing and premium, and picked premium" in attempt.consulted[0]
    assert attempt.words == WORDS
    assert attempt.runner_up.would_have_won[0] == "the LLM had picked it"


async def test_every_attempt_is_told(source):
    told = await explain(source, "declined")
    first, second = (attempt.decision.selected_agent for attempt in told.attempts)
    assert {first, second} == {"billing", "premium"}
    assert f"Declined by {first}" in [step.what for step in told.timeline]


@pytest.mark.parametrize(
    ("task_id", "phrase"),
    [
        ("outage", "it had not been down"),
        ("explored", "at random for exploring"),
        ("advised", "the strategy had picked it"),
        ("nobody", "its text fit had been"),
        ("new-skill", "the skill (a name that is not configured)"),
        ("secret", "the skill accounts"),
    ],
)
async def test_what_held_the_runner_up_back(source, task_id, phrase):
    rival = (await explain(source, task_id)).attempts[-1].runner_up
    assert phrase in " ".join([rival.heading, *rival.would_have_won])


@pytest.mark.parametrize(
    ("task_id", "summary"),
    [
        ("still-open", "went to accounts, and is still open"),
        ("garbled", "has no decision, and ended as invalid"),
        ("nobody", "went to no agent, and ended as unroutable"),
        ("orphan", "ended as unknown"),
        ("stray", "but a Result does"),
    ],
)
async def test_endings(source, task_id, summary):
    assert summary in (await explain(source, task_id)).summary


async def test_an_erased_task_is_still_explained(source):
    told = await explain(source, "private")
    assert (told.ok, told.erased, told.text, len(told.attempts)) == (True, True, None, 1)


async def test_a_file_without_content_tells_all_but_the_words(plain_file):
    told = await explain(plain_file, "tie")
    assert (told.selected_agent, told.text, told.attempts[0].words) == ("premium", None, None)


async def test_an_unknown_id_is_an_error(source):
    with pytest.raises(NotFound):
        await explain(source, "nope")


async def test_an_altered_decision_is_not_passed_off(story, tmp_path):
    batches, _ = edited(story.batches, "Decided", "tie", lambda e, _: e["choice"].update(agent="x"))
    (path := tmp_path / "forged").write_bytes(sealed(rechained(batches), story.namespace))
    with open_file(path) as file:
        told = await explain(file, "tie")
    assert not told.ok
    assert told.attempts[0].differences[0].field == "selected_agent"


async def test_each_claim_about_the_runner_up_comes_true(desk, bus, tmp_path):
    desk.run("asked", REFUND)
    await desk.publish(bus)
    claims = (await explain(LiveLog(bus), "asked")).attempts[0].runner_up.would_have_won

    def winner(change):
        open_desk(scribe := Scribe(Keys(tmp_path, "again"), "again"))
        scribe.step(change)
        scribe.send("asked", REFUND)
        return scribe.state.tasks["asked"].agent

    classes = re.findall(r"(its|billing's) (\w+_class) had been (\w+)", " ".join(claims))
    assert len(classes) == 3
    for whose, field, grade in classes:
        assert winner(Apply((replace(AGENTS[whose == "its"], **{field: grade}),))) == "premium"
    least = round(float(re.search(r"latency_fit ([\d.]+)", " ".join(claims))[1]) * ONE)
    for weight, agent in ((least, "premium"), (least - ONE // 10, "billing")):
        route = Route("default", weights=Weights(latency_fit=weight))
        assert winner(Apply(routes=(route,))) == agent


async def test_the_live_log_is_read_only_around_the_task(desk, bus):
    match = desk.match(PARCEL, None)
    desk.match = lambda *_: match
    for number in range(6_000):
        desk.send(f"t{number}", PARCEL)
        desk.finish(f"t{number}")
        if number % 50 == 0:
            desk.snapshot() if number % 1000 == 0 else desk.commit()
    desk.erase("t1500")
    await desk.publish(bus)
    steps = []
    told = await explain(LiveLog(bus), "t1500", steps.append)
    assert (told.ok, told.erased, told.status) == (True, True, "completed")
    assert 0 < steps[0] < told.timeline[0].position
    assert sum(steps) < desk.chain.position
    assert "was read up to position" in told.caveats[0]
    report = await replay(LiveLog(bus), "t1500")
    assert (report.ok, report.matched) == (True, 1)
    assert report.taken_as_recorded[-1] == f"the snapshot at position {steps[0]}"


async def test_history_shows_each_revision_as_a_difference(source):
    found = await history(source)
    first, explore, _, last = found.revisions
    assert [c.name for c in first.changes if c.kind == "agent"] == [a.name for a in AGENTS]
    assert Edit("tiebreaker.threshold", None, 0.5) in first.changes[5].edits
    assert explore.changes[0].edits == [Edit("explore_one_in", 20, 1)]
    assert (last.by, last.message) == ("finance", "Close the second shipping desk")
    assert [(change.action, change.name, change.edits) for change in last.changes] == [
        ("changed", "premium", [Edit("cost_class", "high", "medium")]),
        ("removed", "shipping-2", []),
        ("removed", "catch-all", []),
    ]
    assert "self-declared" in found.caveats[0]


@pytest.mark.parametrize("verb", ["PURGE", "DELETE"])
async def test_the_log_alone_is_enough_and_verify_misses_the_rest(desk, bus, verb):
    for number in range(12):
        desk.run(f"t{number}", PARCEL)
    desk.snapshot()
    await desk.publish(bus)
    for stream in stream_configs(bus.names).keys() - {bus.names.log_stream}:
        await bus.api(f"STREAM.{verb}.{stream}")
    told = await explain(LiveLog(bus), "t3")
    assert (told.ok, told.status, told.text, told.erased) == (True, "completed", None, False)
    report = await replay(LiveLog(bus))
    assert (report.ok, report.matched, report.content.missing) == (True, 12, 12)
    assert "no erasure" in report.caveats[0]
    assert not (await verify(LiveLog(bus))).ok
    with pytest.raises(NotFound):
        await explain(LiveLog(bus), "nope")


async def test_the_content_says_which_name_was_mistyped_and_what_went_wrong(office):
    book = office.book
    await book.ask(REFUND, id="skill", required_skills=["Refnuds"], trust_domain="moon")
    told = await book.explain("skill")
    assert (told.unknown_names, told.error.code) == (["Refnuds", "moon"], "no_candidates")
    await book.ask(REFUND, id="pin", agent="biling")
    told = await book.explain("pin")
    assert told.unknown_names == ["biling"]
    assert "pinned to a name that no agent has" in told.attempts[0].decision.reasoning
    await book.erase("pin")
    assert "biling" not in repr(await book.explain("pin"))


async def test_turns_and_retries_are_linked_live_and_in_a_file(office, tmp_path):
    book = office.book
    for task_id in ("one", "two", "three"):
        await book.ask(REFUND, id=task_id, conversation="chat")
    for task_id in ("plain", "plain-retry-1"):
        await book.ask(REFUND, id=task_id)
    await book.result(retry := await book.retry("plain"))

    async def has_logged_all():
        return not (await book.status()).open_tasks

    await eventually(has_logged_all)
    await run("export", path := tmp_path / "audit.jsonl")
    with open_file(path) as file:
        for task_id, turns, retries in (
            ("two", ["one", "two", "three"], []),
            ("plain", [], ["plain", retry]),
            (retry, [], ["plain", retry]),
            ("plain-retry-1", [], []),
        ):
            related = (await book.explain(task_id)).related
            assert [each.task_id for each in related.turns] == turns
            assert [each.task_id for each in related.retries] == retries
            assert (await explain(file, task_id)).related == related
    assert re.search(r"two \(this task\) .* billing +completed", (await run("explain", "two")).out)
