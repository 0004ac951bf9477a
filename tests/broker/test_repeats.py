import asyncio

import msgspec

from routebook.schemas import events
from routebook.store.states import load_state
from tests.broker.damaging import stop
from tests.support.rig import REFUND


def other_agents(rig):
    return "".join(f'[agents.{name}]\nurl = "{rig.agent.url}"\n' for name in ("second", "third"))


async def test_feedback_counts_once_however_often_and_to_whichever_leader(rig):
    leader = await rig.coordinator(other_agents(rig))
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="a", agent="billing")
    await asyncio.gather(*(rig.book.feedback("a", "second") for _ in range(30)))
    rate = (await load_state(rig.bus)).history.rate("billing")
    await stop(leader)
    await rig.coordinator(other_agents(rig))
    assert (await rig.book.feedback("a", "second")).wrong == "billing"
    assert len(await rig.events(events.Corrected)) == 1
    await rig.book.feedback("a", "third")
    assert len(await rig.events(events.Corrected)) == 2
    assert (await load_state(rig.bus)).history.rate("billing") == rate


async def test_a_key_rotation_whose_reply_was_lost_is_answered_and_not_repeated(rig):
    async def rotate(request_id):
        subject, headers = rig.names.control("checkpoint"), {"Routebook-Request": request_id}
        reply = await rig.bus.request(subject, b'{"rotate_key": true}', headers)
        return msgspec.json.decode(reply)["public_key"]

    leader = await rig.coordinator()
    key = await rotate("once")
    assert await rotate("once") == key
    await leader.crash()
    await rig.coordinator()
    assert await rotate("once") == key != await rotate("again")
    assert len(await rig.events(events.KeyRotated)) == 2
