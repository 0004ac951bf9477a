import pytest
from msgspec.structs import replace

from routebook.replay.export import export
from routebook.replay.proposal import propose
from routebook.replay.sources import LiveLog, open_file
from routebook.replay.what_if import what_if, what_if_lately
from routebook.routing.revisions import applied
from routebook.schemas.agents import Skill
from routebook.schemas.choices import Advice, Fit, Match, Verdict
from routebook.schemas.control import Apply
from routebook.schemas.rules import ONE, Matching, Route, Tiebreaker, Weights
from tests.replay.story import AGENTS, CONFIG, PARCEL, PASSWORD, REFUND, ROUTES, agent

QUILTS = "Zebra quilting jamboree"
CRAFTS = agent("crafts", "Crafts desk", Skill("chargebacks", examples=(QUILTS, REFUND)))
FAST = Route("default", weights=Weights(latency_fit=5 * ONE))


@pytest.fixture
async def trying(desk, bus, tmp_path):
    """Tries a configuration on the desk's tasks: with their text, and on a default export."""

    async def attempt(config):
        await desk.publish(bus)
        await export(LiveLog(bus), path := tmp_path / "audit.jsonl")
        with open_file(path) as file:
            sources = LiveLog(bus), file
            return [await what_if(s, (await propose(s, config)).registry) for s in sources]

    return attempt


def moves(report):
    return {(move.origin, move.destination): move.count for move in report.moves}


async def test_the_same_configuration_moves_nothing(source):
    report = await what_if(source, (await propose(source, CONFIG)).registry, "tie")
    assert (report.checked, report.unchanged) == (1, 1)
    report = await what_if(source, (await propose(source, CONFIG)).registry)
    assert (report.checked, report.would_tie, report.needs_text, report.needs_strategy) == (
        28,
        0,
        0,
        0,
    )
    # These two came under other revisions.
    assert {e.task_id for move in report.moves for e in move.examples} <= {"explored", "later"}


async def test_a_task_may_be_named_without_its_producer(desk, bus):
    desk.run("@support::refund", REFUND)
    await desk.publish(bus)
    report = await what_if(LiveLog(bus), desk.state.registry, "refund")
    assert report.unchanged == 1


async def test_weights_need_no_text(desk, trying):
    for number in range(4):
        desk.run(f"refund-{number}", REFUND)
    desk.run("parcel", PARCEL)
    for report in await trying(replace(CONFIG, routes=(FAST,))):
        assert (report.checked, report.moved, report.unchanged) == (5, 4, 1)
        assert moves(report) == {("billing", "premium"): 4}
        assert "premium scores highest" in report.moves[0].examples[0].reason
        assert "History is held fixed" in report.caveats[-1]


async def test_the_file_is_the_whole_configuration_and_cards_come_from_the_log(desk, trying):
    desk.step(Apply(tuple(replace(a, url=f"http://127.0.0.1:9/{a.name}") for a in AGENTS)))
    desk.run("refund", REFUND)
    desk.run("parcel", PARCEL)
    renamed = replace(AGENTS[1], name="gold", card=None, url="http://127.0.0.1:9/premium")
    for report in await trying(Apply((renamed,))):
        assert report.moved == 2
        assert {move.destination for move in report.moves} == {"gold", None}


async def test_a_file_with_no_agents_keeps_them(desk, trying):
    desk.run("refund", REFUND)
    for report in await trying(Apply(routes=(FAST,))):
        assert moves(report) == {("billing", "premium"): 1}


async def test_a_new_card_needs_the_text(desk, trying):
    desk.run("quilts", QUILTS)
    desk.run("pinned", PARCEL, agent="shipping")
    live, file = await trying(replace(CONFIG, agents=(*AGENTS, CRAFTS)))
    assert (moves(live), live.needs_text) == ({(None, "crafts"): 1}, 0)
    assert (file.moved, file.needs_text, file.unchanged) == (0, 1, 1)


async def test_a_card_that_cannot_be_read_is_not_taken_for_no_effect(desk, trying):
    desk.run("quilts", QUILTS)
    unread = replace(CRAFTS, card=None, url="http://127.0.0.1:9/new")
    for report in await trying(replace(CONFIG, agents=(*AGENTS, unread))):
        assert (report.unchanged, report.needs_text) == (0, 1)


async def test_a_copy_of_a_known_card_needs_no_text(desk, trying):
    desk.run("parcel", PARCEL)
    cheap = replace(AGENTS[2], name="cheap", uri="routebook://cheap", cost_class="low")
    for report in await trying(replace(CONFIG, agents=(*AGENTS, cheap))):
        assert (report.moved, report.moves[0].destination) == (1, "cheap")


async def test_a_wider_pool_needs_the_text(desk, trying):
    desk.step(Apply(routes=(Route("default", trust_domain="internal"),)))
    desk.run("parcel", PARCEL)
    live, file = await trying(CONFIG)
    assert (live.moved, live.moves[0].origin, file.needs_text) == (1, None, 1)


async def test_a_name_that_was_unknown_is_read_from_the_task(desk, trying):
    desk.run("domain", REFUND, trust_domain="partners", agent="premium")
    agents = AGENTS[0], replace(AGENTS[1], trust_domain="partners")
    live, file = await trying(Apply(agents))
    assert (moves(live), file.needs_text) == ({(None, "premium"): 1}, 1)


async def test_a_child_that_is_read_again_is_not_split(desk, trying):
    both = f"{PASSWORD}. {PARCEL}"
    desk.send("parent", both, route="splitting")
    desk.send("child", both, route="splitting", origin=("parent", 1), preferred_skills=["new"])
    agents = *AGENTS[:-1], replace(AGENTS[-1], reasoning_modes=("new",))
    live, _ = await trying(replace(CONFIG, agents=agents))
    assert (live.unchanged, moves(live)) == (2, {})


async def test_a_new_hold_or_split_counts_as_a_move(desk, trying):
    desk.run("password", PASSWORD)
    desk.send("both", f"{REFUND}. {PARCEL}")
    chosen = desk.state.tasks["both"].agent
    agents = *AGENTS[:-1], replace(AGENTS[-1], approval=True)
    live, _ = await trying(Apply(agents, (Route("default", split=True),)))
    assert moves(live) == {("accounts", "accounts (held)"): 1, (chosen, "(split)"): 1}


async def test_an_agent_below_the_recorded_fits_is_not_guessed_at(desk, trying):
    crowd = [agent(f"a{n}", f"Desk {n}", Skill(f"s{n}")) for n in range(6)]
    desk.step(Apply(tuple(crowd)))
    fits = tuple(Fit(f"a{n}", f"s{n}", 9_000 - n) for n in range(5))
    desk.match = lambda *_: Match("words/1", fits)
    desk.run("crowded", QUILTS)
    _, file = await trying(Apply((crowd[5],)))
    assert (file.moved, file.needs_text) == (0, 1)


async def test_another_model_that_is_not_at_hand(desk, trying, tmp_path):
    desk.run("refund", REFUND)
    live, _ = await trying(Apply(matcher=Matching(str(tmp_path / "no-model"))))
    assert live.needs_text == 1
    assert "no-model" in live.caveats[0]


async def test_a_new_tie_is_counted_and_an_old_one_keeps_its_answer(desk, trying):
    desk.run("plain", REFUND)
    desk.run("tie", REFUND, route="careful", llm=lambda want: Verdict(want.among, "premium"))
    wide = Route("default", tiebreaker=Tiebreaker(threshold=5_000))
    for report in await trying(replace(CONFIG, routes=(*ROUTES, wide))):
        assert (report.would_tie, report.unchanged, report.moved) == (1, 1, 0)


async def test_a_strategy_is_not_second_guessed(desk, trying):
    desk.run("advised", REFUND, route="custom", strategy=Advice(decided=True, pick="premium"))
    for report in await trying(Apply((replace(AGENTS[0], cost_class="high"), *AGENTS[1:]), ROUTES)):
        assert (report.needs_strategy, report.unchanged) == (1, 0)


async def test_a_dry_run_tries_the_latest_tasks(desk, bus, monkeypatch):
    monkeypatch.setattr("routebook.replay.what_if.RECENT_TASKS", 3)
    for number in range(6):
        desk.run(f"refund-{number}", REFUND)
        if number % 2:
            desk.snapshot()
    await desk.publish(bus)
    report = await what_if_lately(LiveLog(bus), applied(desk.state.registry, Apply(routes=(FAST,))))
    assert [e.task_id for e in report.moves[0].examples] == ["refund-3", "refund-4", "refund-5"]
    assert report.checked == 3
