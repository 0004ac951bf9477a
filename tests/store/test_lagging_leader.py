"""What the log says is stored is waited for, and not taken to be gone."""

from routebook.broker.bus import retry_forever
from routebook.schemas.turns import PastTurn
from routebook.store.damage import lost_messages
from routebook.store.past_turns import read_turns
from routebook.store.states import catch_up, nearest_state
from tests.support.lagging import make_leader_lag
from tests.support.rig import REFUND
from tests.support.waiting import eventually


async def finish_a_task(rig, monkeypatch):
    await rig.coordinator()
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="t")

    async def is_logged():
        return not (await rig.book.status()).open_tasks

    await eventually(is_logged)
    make_leader_lag(monkeypatch, rig.names.result_stream)


async def test_a_finished_task_takes_feedback(rig, monkeypatch):
    await finish_a_task(rig, monkeypatch)
    assert (await rig.book.feedback("t", "billing")).task_id == "t"


async def test_a_stream_is_not_called_damaged_while_its_leader_catches_up(rig, monkeypatch):
    await finish_a_task(rig, monkeypatch)
    real, answers = rig.bus.info, []

    async def info(stream):
        found = await real(stream)
        if stream == rig.names.result_stream:
            found["config"]["num_replicas"] = 3
            found["state"]["last_seq"] -= len(answers) < 2
            answers.append(found)
        return found

    state, chain = await nearest_state(rig.bus)
    await catch_up(rig.bus, state, chain)
    monkeypatch.setattr(rig.bus, "info", info)
    assert await lost_messages(rig.bus, state, chain) == []
    assert len(answers) == 3


async def test_an_earlier_turn_is_not_left_out(rig, monkeypatch):
    await finish_a_task(rig, monkeypatch)
    past = PastTurn(task_sequence=1, result_sequence=1, agent="billing", route="default")
    [turn] = await retry_forever(lambda: read_turns(rig.bus, [past]))
    assert turn.agent == "billing"
