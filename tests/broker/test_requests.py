"""How long a control request is repeated."""

import asyncio

from routebook.broker import requests
from routebook.schemas.errors import Unreachable


async def test_long_work_is_asked_of_the_next_leader(rig, monkeypatch):
    monkeypatch.setattr(requests, "_ELECTION_S", 0.1)
    monkeypatch.setattr(requests, "_REPEAT_S", 60)
    answers = [Unreachable("the service stopped before it could answer"), {"is": "done"}]

    async def work(message):
        await asyncio.sleep(2 * requests._ELECTION_S)
        await requests.respond(rig.bus, message.reply, answers.pop(0))

    async with rig.bus.listening(rig.names.control("archive-clear"), work):
        assert await requests.command(rig.bus, "archive-clear", {}, dict) == {"is": "done"}
