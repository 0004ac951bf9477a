"""What no user of the default namespace may do, and the ways round that NATS offers."""

import pytest

from routebook.broker.bus import Denied
from routebook.broker.streams import stream_configs
from routebook.schemas.errors import Refused

PROTECTED = [
    "routebook.log",
    "routebook.results.forged",
    "routebook.stored.forged",
    "routebook.decisions.default",
    "routebook.notes.forged.refusal",
    "routebook.internal.heartbeats",
    "routebook.tasks.default.from.another",
    "$O.ROUTEBOOK_SNAPSHOTS.C.forged",
    "$JS.API.STREAM.DELETE.ROUTEBOOK_LOG",
    "$JS.API.STREAM.PURGE.ROUTEBOOK_RESULTS",
    "$JS.API.STREAM.MSG.DELETE.ROUTEBOOK_RESULTS",
]
GET_RESULT = "$JS.API.STREAM.MSG.GET.ROUTEBOOK_RESULTS"


async def check_cannot_write(user, service):
    """Both are buses. The Result stream must hold a message, and no service may be writing."""

    async def lengths():
        streams = set(stream_configs(service.names)) - {service.names.log_stream}
        return {name: (await service.info(name))["state"]["messages"] for name in streams}

    before, heard = await lengths(), []

    async def hear(message):
        heard.append(message.subject)

    async with service.listening("routebook.control.>", hear):
        await service.connection.flush()
        for subject in PROTECTED:
            with pytest.raises(Denied):
                await user.request(subject, b"{}")
        for target in [*PROTECTED, "routebook.control.erase.by.another"]:
            await user.tell(GET_RESULT, b'{"seq": 1}', reply=target)
            for field in ("deliver_subject", "Deliver_Subject"):
                push = {"name": "push", field: target, "ack_policy": "none", "headers_only": True}
                for path in ("CREATE.{}", "CREATE.{}.push", "DURABLE.CREATE.{}.push"):
                    body = {"stream_name": "ROUTEBOOK_RESULTS", "config": push}
                    with pytest.raises(Refused):
                        await user.api("CONSUMER." + path.format("ROUTEBOOK_RESULTS"), body)
        await user.request(GET_RESULT, b'{"seq": 1}')
        assert await lengths() == before
        assert not await service.get("ROUTEBOOK_LOG", 1, "routebook.results.*")
    assert heard == []
