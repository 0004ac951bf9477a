import httpx

from routebook.cli.demo import demo
from routebook.services.demo import scenario
from tests.cli.running import run
from tests.support.servers import free_port
from tests.support.system import ROUTEBOOK, Process, run_routebook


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


def test_the_demos_agents_take_other_ports(tmp_path):
    with Process([*ROUTEBOOK, "demo", "--agents", "--port", "0"], tmp_path / "log") as agents:
        url = agents.wait_for(r"^(\S+) Performance_Agent")[1]
        card = httpx.get(f"{url}/.well-known/agent-card.json", trust_env=False).json()
    assert card["name"] == "Performance_Agent"
    assert not url.endswith(":9002")


async def test_a_port_goes_only_with_the_agents():
    done = await run("demo", "--port", "0")
    assert (done.status, done.err) == (2, "error: --port goes with --agents\n")
