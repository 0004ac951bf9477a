"""Messages that the parser passes straight to a receiver."""

import pytest

from routebook.broker.parser import parse_headers
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("block", "headers"),
    [
        (b"", None),
        (b"NATS/1.0\r\n\r\n", None),
        (b"NATS/1.0 503\r\n\r\n", {"Status": "503", "Description": ""}),
        (
            b"NATS/1.0 100 Idle Heartbeat\r\nNats-Last-Consumer: 7\r\n\r\n",
            {"Status": "100", "Description": "Idle Heartbeat", "Nats-Last-Consumer": "7"},
        ),
        (b"NATS/1.0\r\nno colon\r\nA: b: \xff\r\n\r\n", {"A": "b: \ufffd"}),
    ],
)
def test_headers_are_read_with_their_status_line(block, headers):
    assert parse_headers(block) == headers


async def test_a_receiver_that_raises_still_gets_later_messages(rig):
    heard = []

    def receive(message):
        heard.append((message.data, message.headers))
        raise ValueError

    async with rig.bus.receiving("news", receive):
        await rig.bus.tell("news", b"first")
        await rig.bus.tell("news", b"second", {"Key": "value"})
        await eventually(lambda: len(heard) == 2)
    assert heard == [(b"first", None), (b"second", {"Key": "value"})]
