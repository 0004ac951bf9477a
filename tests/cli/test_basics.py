"""What every command shares. None of this needs a server."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone

import msgspec
import pytest

from routebook.cli import COMMANDS
from routebook.cli.printing import json_line, one_line, plain, print_table
from routebook.client.tables import read_lines
from routebook.schemas.clock import parse_duration, parse_moment
from routebook.schemas.errors import InvalidInput
from routebook.services.local_server import local_server
from tests.cli.running import run
from tests.support.servers import free_port

NAMES = [name for commands in COMMANDS.values() for name in commands]
HOSTILE = "\x1b]0;x\x07 \x9b2J \r\u202e [bold]:smile:[/]"


def test_the_first_help_page_lists_every_command_and_loads_none():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "routebook", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert all(f"\n  {name} " in done.stdout for name in NAMES)
    assert not any(library in done.stderr for library in ("cyclopts", "nats", "rich", "msgspec"))


def test_send_loads_no_heavy_library():
    words = ["send", "a", "--nats", f"nats://127.0.0.1:{free_port()}"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "routebook", *words],
        capture_output=True,
        text=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 3
    assert "nats" in loaded
    assert not loaded & {"aiohttp.client", "httpx", "pydantic", "numpy", "rich", "faststream"}


@pytest.mark.parametrize("name", NAMES)
async def test_each_command_has_help(name):
    done = await run(name, "--help")
    assert done.status == 0
    assert f"routebook {name}" in done.out


async def test_version_and_completion():
    assert (await run("--version")).out[0].isdigit()
    assert "--trust-domain" in (await run("completion", "bash")).out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["snd"], 'Did you mean "send"'),
        (["send"], "give the task's text"),
        (["send", "- a list"], "goes last, after --"),
        (["send", " "], "text is missing or blank"),
        (["send", "\udcff"], "cannot be written as JSON"),
        (["send", "a", "--trust-domian", "x"], "--trust-domain"),
        (["send", "a", "--context", "{a: 1}"], "--context is not JSON"),
        (["send", "a", "--timeout", "soon"], "not a duration"),
        (["send", "a", "--namespace", "A.b"], "the namespace is"),
        (["send", "--file", "missing.jsonl"], "missing.jsonl: No such file"),
        (["apply", "missing.toml"], "missing.toml: cannot read it"),
        (["watch", "results", "--since", "01/02/2030"], "only one way"),
        (["retry", "--status", "failed"], "both --status and --since"),
        (["export", "-"], "name a file"),
        (["report", "-"], "name a file"),
        (["erase"], "id, --conversation or --user-id"),
        (["send", "DNS", "is", "down"], "unexpected 'is down'; put the whole text in quotes"),
        (["route", "DNS", "fails"], "unexpected 'fails'; put the whole text in quotes"),
        (["verify", "audit.jsonl"], "to read that file, write --from audit.jsonl"),
        (["explain", "a", "my audit.jsonl"], "write --from 'my audit.jsonl'"),
        (["route", "a", "routebook.toml"], "to use that file, write -c routebook.toml"),
        (["erase", "a", "b"], "unexpected 'b' (see `routebook erase --help`)"),
        (["receipt", "a"], "FILE is missing"),
        (["feedback", "a"], "--agent is missing"),
    ],
)
async def test_wrong_use_is_one_line_and_status_2(words, cause):
    done = await run(*words, "--nats", f"nats://127.0.0.1:{free_port()}")
    assert (done.status, done.out) == (2, "")
    assert cause in done.err
    assert done.err.count("\n") == 1


async def test_an_option_without_its_value_is_not_called_missing():
    done = await run("send", "a", "--nats", f"nats://127.0.0.1:{free_port()}", "--id")
    assert (done.status, done.err.partition(" (")[0]) == (2, "error: --id needs a value")


async def test_an_unknown_command_gets_no_cut_off_list():
    done = await run("snd")
    assert done.err == (
        'error: Unknown command "snd". Did you mean "send"? (see `routebook --help`)\n'
    )


@pytest.mark.parametrize("command", ["replay", "explain"])
async def test_a_file_in_place_of_an_id_is_pointed_to_from(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = (command, "audit.jsonl", "--nats", f"nats://127.0.0.1:{free_port()}")
    assert "--from" not in (await run(*words)).err
    (tmp_path / "audit.jsonl").touch()
    done = await run(*words)
    assert done.status == 3
    assert "write --from audit.jsonl" in done.err


async def test_an_unreachable_server_is_status_3_and_shows_no_password():
    done = await run("status", "--nats", f"nats://me:hunter2@127.0.0.1:{free_port()}")
    assert done.status == 3
    assert "cannot reach NATS" in done.err
    assert "hunter2" not in done.err


def test_text_stays_text(capsys):
    assert plain(f"a\r\nb\t{HOSTILE}") == "a\nb\t\\x1b]0;x\\x07 \\x9b2J \\r\\u202e [bold]:smile:[/]"
    assert one_line("ab\ncd", 4) == "ab …"
    assert json_line(HOSTILE).isprintable()
    assert json.loads(json_line(HOSTILE)) == HOSTILE
    print_table(["name"], [[HOSTILE]])
    assert one_line(HOSTILE) in capsys.readouterr().out


def test_lines_are_read_as_people_save_them(tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_bytes(b"\xef\xbb\xbf1\r\n\r\n  \n2")
    assert list(read_lines(file, msgspec.json.decode)) == [1, 2]
    for content, cause in (b"1\n\n{", "line 3: put one whole"), ("1".encode("utf-16"), "is UTF-16"):
        file.write_bytes(content)
        with pytest.raises(InvalidInput, match=cause):
            list(read_lines(file, msgspec.json.decode))


@pytest.mark.parametrize("text", ["90m", "1h30m", "1H 30M", "1.5 hours", " 5400s"])
def test_durations(text):
    assert parse_duration(text) == timedelta(minutes=90)
    span = parse_moment(text, "ahead") - parse_moment(text)
    assert timedelta(minutes=179) < span < timedelta(minutes=181)


@pytest.mark.parametrize(
    "text",
    [
        *("2030-01-31T17:00:00Z", "2030-01-31t17:00z", "2030-02-01 02:00+09:00"),
        *("2030/2/1 2:00 +0900", "2030-01-31\u00a017:00 GMT", "2030-01-31T170000.000Z"),
    ],
)
def test_times(text):
    assert parse_moment(text) == datetime(2030, 1, 31, 17, tzinfo=UTC)


def test_a_date_is_local_midnight():
    assert parse_moment("2030-01-31") == datetime(2030, 1, 31).astimezone()


def test_days_and_times_as_people_type_them():
    seoul = timezone(timedelta(hours=9))
    assert parse_moment("2030-1-31 17", zone=seoul) == datetime(2030, 1, 31, 8, tzinfo=UTC)
    assert parse_moment("2030/01/31", end_of_day=True) == datetime(2030, 2, 1).astimezone()
    assert f"{parse_moment('9:05', zone=seoul):%H:%M}" == "00:05"
    for text, least_h in ("Today", 0), ("yesterday", 24), ("2 Days Ago", 48):
        start = parse_moment(text, zone=UTC)
        assert least_h <= (datetime.now(UTC) - start) / timedelta(hours=1) < least_h + 24.1
    assert parse_moment("in 10 min", "ahead") > datetime.now(UTC) + timedelta(minutes=9)
    with pytest.raises(InvalidInput):
        parse_moment("today", "ahead")


@pytest.mark.parametrize(
    "text",
    [
        *("", "5", "6M", "6M 2w", "-2h", "1.2.2030", "2030-02-30", "9" * 20 + "d"),
        *("2030-01-31+09:00", "2030-01-31 17.30", "2030-01-31 17:00 CST"),
    ],
)
def test_ambiguous_or_impossible_times_are_refused(text):
    with pytest.raises(InvalidInput):
        parse_moment(text)


async def test_credentials_come_from_options_or_the_environment(tmp_path, monkeypatch):
    with local_server(
        tmp_path, sync=False, authorization={"user": "me", "password": "pw"}
    ) as server:
        words = ("send", "a", "--nats", server.url, "--user", "me")
        assert "check the NATS credentials" in (await run(*words, "--password", "wrong")).err
        monkeypatch.setenv("NATS_PASSWORD", "pw")
        assert "no Routebook has run" in (await run(*words)).err


@pytest.mark.parametrize("password", ["hunter/2", "1/hunter", "hunter#2", "hunter?", "hunter,2"])
async def test_a_url_that_cannot_be_read_is_bad_input_and_is_not_quoted(password):
    done = await run("status", "--nats", f"nats://ada:{password}@127.0.0.1:{free_port()}")
    assert done.status == 2
    assert "NATS_PASSWORD" in done.err
    assert "hunter" not in done.out + done.err
