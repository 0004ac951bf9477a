"""The released version's log stream refuses purges and deletions, and is archived all the same."""

import asyncio
import tarfile

import routebook
from tests.services.coordinator.test_erasure import files_holding
from tests.store.test_reader import verify_as_outsider
from tests.store.test_released_data import EXAMPLES, FOLDER, OPEN, SKILLS
from tests.support.scripted_agent import ScriptedAgent
from tests.support.system import run_routebook
from tests.support.waiting import eventually


async def test_a_released_data_folder_is_archived_and_goes_on(start_up, tmp_path):
    with tarfile.open(FOLDER / "routebook-data.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    config = tmp_path / "routebook.toml"

    async def run(*words):
        done = await asyncio.to_thread(run_routebook, *words, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    async with (
        ScriptedAgent("billing", skills=SKILLS["billing"], version="0.3") as billing,
        ScriptedAgent("shipping", skills=SKILLS["shipping"], version="0.3") as shipping,
    ):
        toml = (FOLDER / "routebook.toml").read_text()
        for agent in (billing, shipping):
            toml = toml.replace(f"http://{agent.name}.invalid", agent.url)
        config.write_text(toml)
        up = start_up("-c", config, "--port", 0)
        url = await asyncio.to_thread(up.ready)
        assert "Archived" in await run(
            "archive", "old", "--before", "now", "--drop-content", "--nats", url
        )
        up.terminate()
        await asyncio.to_thread(up.wait)
        assert files_holding(tmp_path / "routebook-data", "okapi") == []
        for index in (tmp_path / "routebook-data/index").iterdir():
            index.unlink()

        url = await asyncio.to_thread(start_up("-c", config, "--port", 0).ready)
        async with routebook.connect(url) as book:
            await book.publish("Please refund my invoice", id="plain")
            await book.resume("billing")
            await book.resume("shipping")
            assert {each: (await book.result(each)).agent for each in OPEN} == OPEN
            assert "Please refund my invoice" not in billing.texts

            async def knows_the_examples():
                previews = [await book.preview(text) for text in EXAMPLES]
                return all(each.decision.selected_agent == "shipping" for each in previews)

            await eventually(knows_the_examples)
            assert (await book.repair(tmp_path / "routebook-data/keys")).findings == []
        await run("verify", "--nats", url)
        await run("export", "audit.jsonl", "--with-content", "--nats", url)
    verify_as_outsider(tmp_path / "audit.jsonl")
