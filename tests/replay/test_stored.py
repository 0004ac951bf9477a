"""Logs that earlier versions wrote. Never mend a failure here by writing the files again."""

import json
from typing import get_args

import msgspec
import pytest

from routebook.replay.recompute import replay
from routebook.replay.sources import open_file
from routebook.replay.verify import verify
from routebook.schemas.control import Checkpoint
from routebook.schemas.events import Event
from routebook.schemas.messages import Method
from tests.replay.forging import batches_in
from tests.replay.write_stored import STORED

FORMATS = sorted(STORED.glob("format-*"))


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
async def test_the_stored_log_replays(source_of, folder):
    report = await replay(await source_of(batches_in(folder / "log.jsonl")))
    assert (report.divergences, report.problems) == ([], [])
    assert report.matched >= 25


@pytest.mark.parametrize("name", ["log.jsonl", "with-content.jsonl"])
@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
async def test_the_stored_audit_file_verifies(folder, name):
    checkpoint = msgspec.json.decode((folder / "checkpoint.json").read_bytes(), type=Checkpoint)
    with open_file(folder / name) as file:
        assert (await replay(file)).ok
        report = await verify(file, checkpoints=[checkpoint])
    assert (report.problems, report.signer_checked) == ([], True)


def test_the_story_covers_every_event_and_method(story):
    events = [event for batch in story.batches for event in json.loads(batch)["events"]]
    kinds = {kind.__name__ for kind in get_args(Event)} - {"FormatUpgraded"}  # only in an old log
    kinds -= {"Repaired", "ContentLost", "DecisionMoved"}  # only after damage: see tests/broker
    kinds -= {"ArchiveOpened", "Archived", "ArchiveCleared", "ArchiveExpired"}  # see tests/archive
    assert {event["type"] for event in events} == kinds
    assert {e["choice"]["method"] for e in events if "choice" in e} == set(get_args(Method))
