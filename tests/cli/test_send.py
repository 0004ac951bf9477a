import asyncio
import base64
import json
import signal
import subprocess

import pytest

from routebook.cli.answers import AnswerPrinter
from routebook.schemas.messages import Progress, Result
from tests.cli.running import run
from tests.support.office import DNS, REFUND
from tests.support.scripted_agent import ScriptedAgent, keep_working, replying
from tests.support.system import ROUTEBOOK
from tests.support.waiting import eventually


def write_tasks(path, *tasks):
    path.write_text("".join(json.dumps(task) + "\n" for task in tasks))
    return path


async def test_the_answer_alone_goes_to_standard_output(office):
    done = await run("send", f"{DNS} \x1b[2J")
    assert (done.status, done.out) == (0, f"{DNS} \\x1b[2J\n")
    assert done.err.startswith("completed · network · task ")


async def test_every_field_is_an_option(office, tmp_path):
    (note := tmp_path / "note.txt").write_bytes(b"\xff")
    number = "0.1234567890123456789012345"
    done = await run(
        *("send", DNS, "--json", "--id", "007", "--conversation", "c", "--agent", "billing"),
        *("--required-skills", "refunds", "--preferred-skills", "a,b", "--deadline", "1h"),
        *("--context", "{}", "--metadata", f'{{"n":{number}}}', "--attach", note),
        *("--parts", '[{"data": {"order": 7}}]'),
    )
    [result] = done.rows
    assert (result["task_id"], result["agent"], result["conversation"]) == ("007", "billing", "c")
    assert f'"metadata":{{"n":{number}}}' in done.out
    assert office.billing.sends[0].message["parts"][1:] == [
        {"data": {"order": 7}},
        {
            "raw": base64.b64encode(b"\xff").decode(),
            "filename": "note.txt",
            "mediaType": "text/plain",
        },
    ]
    refused = await run("send", DNS, "--trust-domain", "secret", "--json")
    assert (refused.status, refused.rows[0]["status"]) == (1, "unroutable")


@pytest.mark.parametrize(("state", "status"), [("failed", 1), ("input_required", 0)])
async def test_the_exit_status_follows_the_ending(office, state, status):
    office.network.script = replying(lambda call: call.task(state, said="Which site?"))
    done = await run("send", DNS)
    assert done.status == status
    assert state in done.err
    assert "Which site?" in done.out + done.err


async def test_progress_is_shown_while_the_agent_works(office):
    async def events(call):
        yield call.task("submitted")
        yield call.status("working", "Looking it up")
        yield call.chunk("Hel")
        yield call.chunk("lo", append=True)
        yield call.status("completed")

    office.billing.script = lambda call: call.stream(events(call))
    done = await run("send", REFUND)
    assert done.out == "Hello\n"
    assert done.err.startswith("billing: Looking it up\nHello\ncompleted")


@pytest.mark.parametrize(("chunks", "shown"), [(["Hel", "lo"], "Hello\n"), (["lo"], "lo\nHello\n")])
def test_a_terminal_gets_a_streamed_answer_once_unless_some_was_missed(
    capsys, monkeypatch, chunks, shown
):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    answer = AnswerPrinter(json=False)
    for text in chunks:
        answer.show(Progress("t", "a", "chunk", text=text))
    answer.finish(Result(task_id="t", status="completed", text="Hello"))
    assert capsys.readouterr().out == shown


async def test_send_says_which_agent_it_waits_for(office, monkeypatch):
    said = []
    monkeypatch.setattr("routebook.cli.send.PATIENCE_S", 0.01)
    monkeypatch.setattr("routebook.cli.send.warn", said.append)
    await office.book.pause("network")
    sending = asyncio.create_task(run("send", DNS))
    assert await eventually(lambda: said) == ["Waiting: network is paused with 1 queued."]
    await office.book.resume("network")
    assert (await sending).status == 0


async def test_a_task_outlives_the_wait_and_is_fetched_later(office):
    await office.book.pause("network")
    assert (await run("send", DNS, "--id", "late", "--no-wait")).out == "late\n"
    waited = await run("send", DNS, "--id", "late", "--timeout", "50ms")
    assert (waited.status, (await run("result", "late")).status) == (1, 1)
    await office.book.resume("network")
    assert (await run("result", "late", "--wait")).out == f"{DNS}\n"
    assert (await run("send", "other", "--id", "late")).status == 2
    assert office.network.texts == [DNS]


async def test_result_says_what_an_open_task_waits_for(office, monkeypatch):
    await office.book.pause("network")
    await office.book.publish(DNS, id="late")

    async def is_queued():
        return any(agent.queued for agent in (await office.book.status()).agents)

    await eventually(is_queued)
    done = await run("result", "late")
    assert done.status == 1
    assert done.err == "error: the task 'late' is still open: network is paused with 1 queued\n"
    mistyped = await run("result", "lat")
    assert (mistyped.status, "the id is wrong" in mistyped.err) == (1, True)

    said = []
    monkeypatch.setattr("routebook.cli.send.PATIENCE_S", 0.01)
    monkeypatch.setattr("routebook.cli.send.warn", said.append)
    waiting = asyncio.create_task(run("result", "late", "--wait"))
    assert await eventually(lambda: said) == ["Waiting: network is paused with 1 queued."]
    await office.book.resume("network")
    assert (await waiting).status == 0


async def test_an_erased_id_that_is_sent_again_says_that_nothing_ran(office):
    await office.book.ask(DNS, id="gone")
    await office.book.erase("gone")
    done = await run("send", DNS, "--id", "gone")
    assert (done.status, office.network.texts) == (1, [DNS])
    assert "its id never runs again" in done.err


async def test_a_file_is_answered_in_order_past_a_slow_task(office, tmp_path, monkeypatch):
    monkeypatch.setattr("routebook.cli.task_files.WINDOW", 4)
    office.billing.script = keep_working
    texts = [REFUND, *(f"{DNS} {number}" for number in range(30))]
    file = write_tasks(tmp_path / "tasks.jsonl", *({"text": text} for text in texts))
    sending = asyncio.create_task(run("send", "--file", file, "--json", "--metadata", "7"))
    await eventually(lambda: len(office.network.sends) == 30 and office.billing.tasks)
    office.billing.finish(next(iter(office.billing.tasks)), REFUND)
    done = await sending
    assert [(row["text"], row["metadata"]) for row in done.rows] == [(text, 7) for text in texts]
    assert (done.status, done.err.splitlines()[-1]) == (0, "31 completed")


async def test_a_file_with_ids_can_be_sent_again(office, tmp_path):
    file = write_tasks(tmp_path / "tasks.jsonl", {"id": "a", "text": DNS})
    assert (await run("send", "--file", file, "--no-wait")).out == "a\n"
    assert (await run("send", "--file", file)).out.split()[:3] == ["a", "completed", "network"]
    done = await run("send", "--json", "--file", write_tasks(file, {"id": "a", "text": REFUND}))
    assert (done.status, done.rows[0]["error"]["code"]) == (1, "id_conflict")
    assert (office.network.texts, office.billing.texts) == ([DNS], [])


@pytest.mark.parametrize(
    ("second", "cause"),
    [({"txt": "a"}, 'did you mean "text"'), ({"text": "a", "agent": "x"}, "differs from --agent")],
)
async def test_one_bad_line_means_that_nothing_is_sent(office, tmp_path, second, cause):
    file = write_tasks(tmp_path / "tasks.jsonl", {"text": DNS}, second)
    done = await run("send", "--file", file, "--agent", "network")
    assert done.status == 2
    assert "line 2: " in done.err
    assert cause in done.err
    assert (await office.book.ask(DNS)).task_sequence == 1


async def test_send_says_when_no_dispatcher_runs_and_ctrl_c_is_quiet(
    start_system, nats_url, namespace
):
    async with ScriptedAgent() as agent:
        await start_system(f'[agents.a]\nurl = "{agent.url}"', only="coordinator")
        words = ["send", "a", "--agent", "a", "--nats", nats_url, "--namespace", namespace]
        send = await asyncio.create_subprocess_exec(*ROUTEBOOK, *words, stderr=subprocess.PIPE)
        try:
            assert b"no dispatcher runs" in await send.stderr.readline()
        finally:
            send.send_signal(signal.SIGINT)
        _, rest = await send.communicate()
    assert send.returncode == 130
    assert b"goes on" in rest
    assert b"Traceback" not in rest


async def test_a_closed_pipe_ends_watch_quietly(office):
    await asyncio.gather(*(office.book.ask(DNS + " x" * 20_000, agent="network") for _ in range(5)))
    pipeline = f"{' '.join(ROUTEBOOK)} watch results --json | head -c 1"
    shell = await asyncio.create_subprocess_shell(
        pipeline, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    assert await shell.communicate() == (b"{", b"")
