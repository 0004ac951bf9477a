"""A whole data folder that the released version wrote opens, goes on, replays and verifies."""

import asyncio
import tarfile

import routebook
from routebook.broker.connection import NatsSettings, open_bus
from routebook.replay.receipts.reader import ReceiptFile
from routebook.replay.receipts.verify import verify_receipt
from routebook.replay.recompute import replay
from routebook.services.local_server import local_server
from tests.replay.write_stored import STORED
from tests.services.coordinator.test_erasure import files_holding
from tests.store.test_reader import verify_as_outsider
from tests.support.scripted_agent import ScriptedAgent
from tests.support.system import run_routebook
from tests.support.waiting import eventually

FOLDER = STORED / "data-folder-1"
OPEN = {"open-1": "billing", "open-2": "shipping", "turn-2": "billing"}
EXAMPLES = ("The voucher for the giraffe lamp", "The courier left it with a neighbour")
SKILLS = {
    "billing": [{"id": "billing", "examples": ["Please refund my invoice", "I was charged twice"]}],
    "shipping": [{"id": "shipping", "examples": ["Where is my parcel", "Track my delivery"]}],
}


async def test_todays_up_goes_on_from_the_released_data_folder(start_up, tmp_path):
    with tarfile.open(FOLDER / "routebook-data.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    data, config = tmp_path / "routebook-data", tmp_path / "routebook.toml"
    # The released version never led again after such a message, so it ends the log.
    with local_server(data) as server:
        async with open_bus(NatsSettings(server.url)) as bus:
            await bus.publish(bus.names.log, b"a stray\nmessage")
    assert files_holding(data, "narwhal")

    async with (
        ScriptedAgent("billing", skills=SKILLS["billing"], version="0.3") as billing,
        ScriptedAgent("shipping", skills=SKILLS["shipping"], version="0.3") as shipping,
    ):
        toml = (FOLDER / "routebook.toml").read_text()
        for agent in (billing, shipping):
            toml = toml.replace(f"http://{agent.name}.invalid", agent.url)
        config.write_text(toml)
        url = await asyncio.to_thread(start_up("-c", config, "--port", 0).ready)
        async with routebook.connect(url) as book:
            assert {agent.url for agent in await book.agents()} == {billing.url, shipping.url}
            await book.resume("billing")
            await book.resume("shipping")
            for task_id, agent in OPEN.items():
                result = await book.result(task_id)
                assert (result.status, result.agent) == ("completed", agent)

            answer = next(call.message for call in billing.sends if call.text == "Number 12")
            assert answer["taskId"].startswith("remote-")  # the question that was stored

            await book.publish("Please refund my invoice", id="plain")
            assert (await book.ask("I was charged twice today")).agent == "billing"
            assert "Please refund my invoice" not in billing.texts
            assert (await book.result("plain")).text == "billing: Please refund my invoice"

            async def knows_the_examples():
                previews = [await book.preview(text) for text in EXAMPLES]
                return all(each.decision.selected_agent == "shipping" for each in previews)

            await eventually(knows_the_examples)

            assert (await book.result("erased")).status == "erased"
            await eventually(lambda: not files_holding(data, "narwhal"))
            for task_id, word in (("retried", "okapi"), ("taught", "giraffe")):
                original, copy = (await book.erase(task_id)).task_ids
                assert (original, copy[:-10]) == (task_id, f"{task_id}-retry-")
                assert files_holding(data, word) == []

            for task_id in ("plain", "erased", "turn-2"):
                await book.receipt(task_id, path := tmp_path / "receipt.jsonl", with_content=True)
                receipt = ReceiptFile(path.read_bytes())
                assert (await verify_receipt(receipt)).problems == []
                assert (report := await replay(receipt)).ok
                assert "the settings of shipping" in report.taken_as_recorded[-1]
                assert EXAMPLES[1] not in path.read_text()
                verify_as_outsider(path)

        audit = tmp_path / "audit.jsonl"
        for words in (["replay"], ["verify"], ["export", audit, "--with-content"]):
            done = await asyncio.to_thread(run_routebook, *words, "--nats", url)
            assert done.returncode == 0, done.stdout + done.stderr
    assert run_routebook("verify", "--from", audit).returncode == 0
    verify_as_outsider(audit)
