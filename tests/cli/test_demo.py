from routebook.cli.demo import demo
from routebook.services.demo import scenario
from tests.support.servers import free_port
from tests.support.system import run_routebook


def test_the_demo_tells_its_story_and_leaves_nothing(tmp_path):
    elsewhere = {"TMPDIR": str(tmp_path), "NATS_URL": f"nats://127.0.0.1:{free_port()}"}
    shown = run_routebook("demo", cwd=tmp_path, env=elsewhere)
    assert (shown.returncode, shown.stderr) == (0, "")
    rows = [line.split()[-1] for line in shown.stdout.splitlines() if line.startswith("task-")]
    assert rows == [
        *["Connectivity_Troubleshooting_Agent"] * 3,
        *["Performance_Agent"] * 5,
        "unroutable",
    ]
    for words in ("canned", "not relevant", "9 matched, 0 diverged"):
        assert words in shown.stdout
    assert "still open" not in shown.stdout
    assert not list(tmp_path.iterdir())


async def test_a_misroute_fails_the_demo(monkeypatch, capsys):
    monkeypatch.setitem(scenario.REQUESTS, "DNS resolution", "Performance_Agent")
    assert await demo() == 1
    assert "(WRONG)" in capsys.readouterr().out
