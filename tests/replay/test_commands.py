"""The commands, as a user runs them: on the story's file, and on a running system."""

import asyncio
import json

import pytest

from tests.replay.forging import edited, sealed
from tests.support.office import DNS, REFUND
from tests.support.system import agents_toml, run_routebook, write_config


async def routebook(*words, status=0):
    done = await asyncio.to_thread(run_routebook, *words)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr if status else done.stdout


async def data(*words, status=0):
    return json.loads(await routebook(*words, "--json", status=status))


async def test_an_audit_of_a_running_system(office, tmp_path):
    book, file, kept = office.book, tmp_path / "audit.jsonl", tmp_path / "checkpoint.json"
    await book.ask(REFUND, id="refund")
    await book.ask(f"{DNS} \x1b[2J [bold]at Acme", id="dns/1")
    await book.ask(f"{REFUND} for my medical bill", id="private")
    await book.erase("private")
    assert (await book.replay("refund")).matched == 1
    assert (await book.explain("private")).erased

    told = await routebook("explain", "dns/1")
    assert told.startswith("Task dns/1 went to network, and ended as completed.")
    assert "\\x1b[2J [bold]at Acme" in told
    kept.write_text(await routebook("checkpoint"))
    with kept.open("a") as more:
        more.write(await routebook("checkpoint", "--rotate-key", "--json"))
    live = await data("verify", "--checkpoint", kept)
    assert (live["signer_checked"], len(live["public_keys"]), live["checkpoints"]) == (True, 2, 2)
    assert (live["tasks"]["finished"], live["content"]["checked"]) == (3, 4)

    await routebook("export", file, "--with-content")
    assert b"medical" not in file.read_bytes()
    saved = await data("verify", "--from", file, "--key", live["public_keys"][0])
    assert (saved["signer_checked"], saved["unsigned_tail"]) == (True, 0)
    report = await data("replay", "--from", file, "--rematch")
    assert (report["checked"], report["matched"], report["diverged"]) == (3, 3, 0)
    assert (report["rematch"]["same"], report["rematch"]["no_text"]) == (2, 1)

    fewer = write_config(tmp_path / "fewer.toml", agents_toml({"billing": office.billing.url}))
    for words in (["replay", "--what-if", fewer], ["apply", fewer, "--prune", "--dry-run"]):
        effect = await data(*words)
        assert [effect[key] for key in ("checked", "moved", "would_tie", "needs_text")] == [
            3,
            1,
            0,
            0,
        ]
        assert (effect["moves"][0]["from"], effect["moves"][0]["to"]) == ("network", None)


async def test_a_file_needs_no_server(story, tmp_path):
    offline = ["--from", story.plain]
    assert "consistent, signer not checked" in await routebook("verify", *offline)
    assert 'cost_class: "high" -> "medium"' in await routebook("history", *offline)
    assert "the LLM had picked it" in await routebook("explain", "tie", *offline)
    (config := tmp_path / "fast.toml").write_text("[routes.default]\nweights = {latency_fit = 5}")
    assert "premium scores highest" in await routebook("replay", "--what-if", config, *offline)


async def test_an_altered_file_fails_both_checks(story, tmp_path):
    batches, position = edited(
        story.batches, "Decided", "plain", lambda event, _: event["choice"].update(agent="premium")
    )
    (path := tmp_path / "forged.jsonl").write_bytes(sealed(batches, story.namespace))
    replayed = await routebook("replay", "--from", path, status=1)
    assert "selected_agent: logged premium, recomputed billing" in replayed
    verified = await routebook("verify", "--from", path, status=1)
    assert f"the first bad position is {position}" in verified


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["explain", "nope"], "no task with the id 'nope'"),
        (["verify", "--key", "abc"], "neither 64 hex digits nor a file"),
        (["verify", "--checkpoint", __file__], "is not a checkpoint"),
    ],
)
async def test_bad_input(story, words, cause):
    assert cause in await routebook(*words, "--from", story.plain, status=2)
