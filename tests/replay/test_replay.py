import pytest
from msgspec.structs import replace

from routebook.replay.recompute import replay
from routebook.replay.sources import LiveLog, open_file
from routebook.schemas.choices import Fit, Match
from routebook.schemas.clock import to_datetime
from routebook.schemas.errors import InvalidInput, NotFound
from tests.replay.forging import edited, rechained
from tests.replay.scribe import START_MS
from tests.replay.story import PARCEL, REFUND


async def test_every_decision_is_recomputed(source, story):
    report = await replay(source)
    assert report.ok
    assert report.checked == report.matched == story.scribe.state.decisions == 32
    assert (report.diverged, report.snapshots_checked) == (0, 2)
    assert (report.recorded.llm_verdicts, report.recorded.strategy_replies) == (2, 2)
    assert "an LLM's answer (2 decisions)" in report.taken_as_recorded
    assert (report.content.checked, report.content.erased) == (29, 1)


@pytest.mark.parametrize(
    ("task_id", "decisions"),
    [("plain", 1), ("declined", 2), ("private", 1), ("still-open", 1), ("garbled", 0)],
)
async def test_one_task(source, task_id, decisions):
    report = await replay(source, task_id)
    assert (report.ok, report.checked, report.matched) == (True, decisions, decisions)


async def test_an_unknown_id_is_an_error(source):
    with pytest.raises(NotFound, match="no task with the id 'nope'"):
        await replay(source, "nope")


async def test_a_time_range_holds_its_start_and_not_its_end(source):
    second = [to_datetime(START_MS + 1000 * n) for n in range(30)]
    report = await replay(source, since=second[2], until=second[4])
    assert report.methods == {"pinned": 1, "no_candidates": 1}
    assert (await replay(source, since=second[24])).checked == 5
    with pytest.raises(InvalidInput, match="not before"):
        await replay(source, since=second[4], until=second[2])


def _score(event, _):
    event["choice"]["scores"][0][3] -= 1


def _set(*path, to):
    def change(event, _):
        for key in path[:-1]:
            event = event[key]
        event[path[-1]] = to

    return change


ALTERATIONS = {
    "scores.billing.cost_fit": ("Decided", "plain", _score),
    "selected_agent": ("Decided", "plain", _set("choice", "agent", to="premium")),
    "method": ("Decided", "plain", _set("choice", "method", to="pinned")),
    "shared_by": ("Decided", "plain", _set("choice", "shared_by", to="load")),
    "confidence": ("Decided", "plain", _set("choice", "confidence", to=1)),
    "rejected.accounts": ("Decided", "plain", _set("choice", "rejected", to=[])),
    "revision": ("Decided", "plain", _set("revision", to=2)),
    "route": ("Decided", "plain", _set("route", to="careful")),
    "attempt": ("Decided", "plain", _set("attempt", to=2)),
    "number": ("Decided", "plain", _set("number", to=7)),
    "observed.match": ("Decided", "plain", _set("observed", to={})),
    "task_id": ("Decided", "plain", _set("task", to="another")),
    "scores.billing.latency_fit": (
        "AgentRegistered",
        None,
        _set("agent", "latency_class", to="low"),
    ),
}


@pytest.mark.parametrize("careful", [False, True], ids=["edited", "rechained"])
@pytest.mark.parametrize("field", ALTERATIONS)
async def test_an_alteration_diverges_with_its_field_named(source_of, story, field, careful):
    batches, position = edited(story.batches, *ALTERATIONS[field])
    report = await replay(await source_of(rechained(batches) if careful else batches))
    assert not report.ok
    assert report.checked == report.matched + report.diverged
    assert field in [difference.field for difference in report.divergences[0].differences]
    broken = [problem.position for problem in report.problems if "altered" in problem.message]
    assert broken == ([] if careful else [position])


async def test_a_file_changed_in_a_text_editor(story, tmp_path):
    text = story.full.read_text().replace('"choice":{"agent":"billing"', '"choice":{"agent":"x"', 1)
    (path := tmp_path / "edited.jsonl").write_text(text, encoding="utf-8-sig", newline="\r\n")
    with open_file(path) as file:
        report = await replay(file)
    difference = report.divergences[0].differences[0]
    assert str(difference) == "selected_agent: logged x, recomputed billing"
    assert report.problems[0].position == report.divergences[0].position


async def test_an_altered_outcome_shows_in_later_scores(source_of, story):
    batches, _ = edited(story.batches, "Finished", "plain", _set("status", to="failed"))
    report = await replay(await source_of(rechained(batches)))
    fields = [difference.field for difference in report.divergences[0].differences]
    assert "scores.billing.historical_performance" in fields


async def test_a_delivery_needs_a_decision(source_of, story):
    batches, _ = edited(story.batches, "Decided", "plain", lambda e, events: events.remove(e))
    report = await replay(await source_of(rechained(batches)))
    assert "'plain' was dispatched with no decision" in report.problems[0].message


async def test_a_snapshot_is_rechecked(source_of, story):
    batches, position = edited(story.batches, "SnapshotTaken", None, _set("digest", to="00"))
    report = await replay(await source_of(rechained(batches)))
    assert (report.ok, report.diverged) == (False, 0)
    assert [problem.position for problem in report.problems] == [position]


async def test_rematching_finds_the_logged_fits(source):
    rematch = (await replay(source, rematch=True)).rematch
    assert (rematch.same, rematch.drifted, rematch.no_text) == (25, 0, 1)


async def test_rematching_a_task_knows_what_had_been_taught(source):
    assert (await replay(source, "taught", rematch=True)).rematch.same == 1


async def test_without_content_nothing_is_rematched(plain_file):
    report = await replay(plain_file, rematch=True)
    assert (report.ok, report.rematch.checked, report.rematch.no_text) == (True, 0, 26)
    assert "holds no content" in report.caveats[0]


async def test_drift_is_not_divergence(desk, bus):
    true_match = desk.match
    desk.match = lambda *_: Match("words/0", (Fit("shipping", "tracking", 9_000),))
    desk.run("far", REFUND)
    desk.match = lambda *asked: replace(
        match := true_match(*asked),
        fits=(replace(match.fits[0], value=match.fits[0].value - 3), *match.fits[1:]),
    )
    desk.run("near", PARCEL)
    await desk.publish(bus)
    report = await replay(LiveLog(bus), rematch=True)
    assert (report.ok, report.matched, report.rematch.drifted) == (True, 2, 2)
    assert [drift.changes_choice for drift in report.rematch.drifts] == [True, False]
    assert report.rematch.drifts[1].gap == 0.0003


async def test_without_a_coordinator_it_says_what_it_could_not_check(desk, bus):
    desk.run("one", REFUND)
    await desk.publish(bus)
    report = await replay(LiveLog(bus))
    assert (report.ok, report.matched, report.content.unchecked) == (True, 1, 1)
    assert "No coordinator" in report.caveats[0]
