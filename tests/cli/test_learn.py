from tests.cli.running import run
from tests.support.office import REFUND

TICKETS = "Subject;Team\nmy zebra escaped;Network\nthe llama spits;Billing\n"
COLUMNS = "--text-column", "Subject", "--agent-column", "Team"


async def test_learning_listing_and_forgetting_a_file(office, tmp_path):
    (file := tmp_path / "tickets.csv").write_text(TICKETS + "an okapi hides;Zoo\n")
    refused = await run("learn", file, *COLUMNS)
    assert (refused.status, "line 4: no agent" in refused.err) == (2, True)
    assert (await run("route", "my zebra escaped")).status == 1

    done = await run("learn", file, *COLUMNS, "--skip-bad-rows")
    assert (done.out, "line 4" in done.err) == ("Learned 2 examples from tickets.csv.\n", True)
    assert (await run("route", "my zebra escaped")).out.startswith("network (confidence ")
    assert (await run("learn", "--list")).out.split() == ["source", "examples", "tickets.csv", "2"]

    (one := tmp_path / "one.csv").write_text("text\nthe llama spits\n")
    for forgotten in (one, file):
        assert (await run("learn", "--forget", forgotten)).out == "Forgot 1 example.\n"
    assert (await run("route", "my zebra escaped")).status == 1
    assert (await office.book.status()).decisions == 0


async def test_forgetting_a_file_keeps_another_of_the_same_name(office, tmp_path):
    for month, text in (("jan", "my zebra escaped"), ("feb", "the llama spits")):
        (file := tmp_path / month / "export.csv").parent.mkdir()
        file.write_text(f"text,agent\n{text},network\n")
        await run("learn", file)
    assert (await run("learn", "--forget", file)).out == "Forgot 1 example.\n"
    assert (await run("route", "my zebra escaped")).out.startswith("network (confidence ")


async def test_config_and_apply_keep_an_agents_examples(office, tmp_path):
    await office.book.add_agent("network", examples=["my zebra escaped"])
    await office.book.ask(REFUND)
    (file := tmp_path / "saved.toml").write_text((await run("config")).out)
    tried = (await run("apply", file, "--prune", "--dry-run", "--json")).rows[0]
    assert tried["changes"] == []
    assert (await run("apply", file, "--prune", "--json")).rows[0]["changes"] == []
    for words in ((), ("-c", file)):
        decision = (await run("route", "my zebra escaped", "--json", *words)).rows[0]
        assert decision["selected_agent"] == "network"
