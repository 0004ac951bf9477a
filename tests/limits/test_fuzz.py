"""Our parsers, on input that nobody would write."""

import asyncio
import json
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nats.aio.client import Client

from routebook.agents.card_shapes import parse_card
from routebook.agents.dialects import dialects_of
from routebook.agents.errors import CardProblem
from routebook.broker.parser import TolerantParser
from routebook.matching.examples import Example
from routebook.matching.matcher import Matcher
from routebook.schemas.agents import Card
from routebook.schemas.clock import parse_moment
from routebook.schemas.errors import InvalidInput
from routebook.schemas.limits import CARD_BYTES
from tests.cli.running import run
from tests.limits.mutating import places_in
from tests.replay.forging import batches_in, dump, rechained, sealed
from tests.replay.write_stored import STORED
from tests.routing.worlds import agent

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)

TOKENS = st.binary(min_size=1, max_size=8).filter(lambda b: not set(b) & set(b" \t\r\n"))
HEADERS = st.builds(
    bytes.__add__, st.sampled_from([b"", b"NATS/1.0", b"NATS/1.0 ", b"NATS/1.0\r\n"]), st.binary()
)
ODD_VALUES = [None, True, -1, 0, 2**63, 10**30, 10**17, 0.5, "", "?", "\x00", "x" * 300, [], {}]


class Listener(Client):
    def __init__(self):
        super().__init__()
        self.heard = []

    async def _process_msg(self, sid, subject, reply, data, headers):
        parsed = await self._process_headers(headers)
        self.heard.append(self._build_message(sid, subject, reply, data, parsed).data)


@seeded
@given(st.lists(st.tuples(TOKENS, TOKENS, HEADERS, st.binary()), max_size=4), st.integers(1, 50))
def test_every_message_is_heard_however_the_bytes_are_cut(messages, step):
    wire = b"".join(
        b"+OK\r\nHMSG %b 1 %b %d %d\r\n%b\r\n" % (subject, reply, len(h), len(h + data), h + data)
        for subject, reply, h, data in messages
    )
    parser = TolerantParser(listener := Listener())

    async def feed():
        for start in range(0, len(wire), step):
            await parser.parse(wire[start : start + step])

    asyncio.run(feed())
    assert listener.heard == [data for *_, data in messages]


WORDS = st.text(max_size=12) | st.sampled_from(["http://[", "//:x", "a. b. c. d", "?", "7", "__"])
SKILLS = st.fixed_dictionaries({"id": WORDS, "examples": st.lists(WORDS, max_size=4)})
CARDS = st.fixed_dictionaries(
    {"name": WORDS, "description": WORDS, "url": WORDS, "skills": st.lists(SKILLS, max_size=3)}
)


@seeded
@given(st.lists(CARDS, min_size=1, max_size=3), WORDS, WORDS)
def test_any_card_that_is_read_can_be_logged_matched_and_addressed(documents, text, lesson):
    agents = [agent(f"a{n}", card=parse_card(json.dumps(d))) for n, d in enumerate(documents)]
    for one in agents:
        assert msgspec.json.decode(msgspec.json.encode(one.card), type=Card) == one.card
        assert all(dialect.url.startswith(one.url) for dialect in dialects_of(one.endpoint))
    matcher = Matcher(agents, examples=[Example(lesson, "a0", "person")])
    for match in matcher.match_many([text, lesson], [None, frozenset(["a0"])]):
        assert all(0 <= fit.value <= 10_000 for fit in match.fits)


@pytest.mark.parametrize(
    "card",
    [
        {"skills": ["a"] * (CARD_BYTES // 6)},
        {"skills": ["x" * 501]},
        {"name": "", "url": "/" * 5000},
    ],
)
def test_a_card_that_would_outgrow_a_message_of_the_log_is_refused(card):
    text = json.dumps(card)
    assert len(text) < CARD_BYTES
    with pytest.raises(CardProblem, match="shorten it"):
        parse_card(text)


@seeded
@given(st.text("0123456789-:.TZ+ dhmswago", max_size=26) | st.datetimes().map(str))
def test_a_time_is_read_or_refused(text):
    for direction in ("back", "ahead"):
        try:
            assert parse_moment(text, direction).tzinfo
        except InvalidInput as error:
            assert "use a duration" in str(error)


def forged(seed):
    """The stored log with one value replaced, and its chain made whole again."""
    chance = random.Random(seed)
    batches = [json.loads(batch) for batch in batches_in(STORED / "format-1" / "log.jsonl")]
    events = [event for batch in batches for event in batch["events"]]
    kind = chance.choice(sorted({event["type"] for event in events}) + ["Decided", "Received"] * 9)
    event = chance.choice([event for event in events if event["type"] == kind])
    holder, key = chance.choice(list(places_in(event)))
    alike = [value for value in ODD_VALUES if type(value) is type(holder[key])]
    holder[key] = chance.choice([*alike, None])
    return sealed(rechained(map(dump, batches)), "routebook"), event.get("task") or "plain"


@pytest.mark.parametrize("seed", range(25))
async def test_no_forged_audit_file_crashes_a_command(seed, tmp_path):
    data, task_id = forged(seed)
    (file := tmp_path / "audit.jsonl").write_bytes(data)
    (config := tmp_path / "what-if.toml").write_text("[rules]\nfloor = 0.9")
    for words in (
        ["verify"],
        ["replay"],
        ["replay", "--what-if", config],
        ["history"],
        ["tasks"],
        ["explain", task_id.replace("\x00", "")],
        ["report", tmp_path / "report.html"],
    ):
        assert (await run(*words, "--from", file)).status in (0, 1, 2), words
