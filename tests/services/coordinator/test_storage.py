import pytest

import routebook
from routebook.schemas import events
from tests.support.rig import REFUND


async def test_at_max_bytes_new_tasks_are_refused_and_open_ones_finish(rig):
    await rig.coordinator('[storage]\nmax_bytes = "2MB"')
    accepted = []
    with pytest.raises(routebook.Refused, match="nearly full"):
        for _ in range(2_000):
            accepted.append(await rig.book.publish(REFUND, metadata="x" * 5_000))
            await rig.book.status()  # which also waits for the gate to look
    assert 100 < len(accepted) < 400
    assert not (await rig.book.status()).accepting

    await rig.dispatcher()
    assert {(await rig.book.result(task_id)).status for task_id in accepted} == {"completed"}

    await rig.book.apply(rig.config('[storage]\nmax_bytes = "20MB"'))
    assert (await rig.book.ask(REFUND)).status == "completed"


async def test_a_single_server_refuses_replicas(rig):
    await rig.coordinator()
    with pytest.raises(routebook.InvalidConfig, match="single server"):
        await rig.book.apply(rig.config("[storage]\nreplicas = 3"))


async def test_a_revision_larger_than_a_message_takes_effect_whole(rig):
    await rig.coordinator()
    (rig.folder / "card.json").write_text(f'{{"name": "x", "description": "{"word " * 2000}"}}')
    many = "".join(
        f'[agents.a{n}]\nurl = "{rig.agent.url}"\ncard = "card.json"\n' for n in range(300)
    )
    applied = await rig.book.apply(rig.config(many))
    assert (applied.revision, len(applied.changes)) == (2, 300)
    assert len(await rig.book.agents()) == len(await rig.events(events.AgentRegistered)) == 301
