import json
import stat
import subprocess
from contextlib import ExitStack

import httpx
import pytest

from tests.services.local_compose import ROOT, LocalCompose
from tests.support.system import run_routebook
from tests.support.waiting import wait_until


@pytest.mark.timeout(300)
@pytest.mark.parametrize("profile", ["", "cluster"])
def test_the_compose_file_gives_a_working_system(tmp_path, profile):
    subprocess.run([ROOT / "deploy/make-secrets"], cwd=tmp_path, check=True)
    assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600
    secrets = dict(line.split("=") for line in (tmp_path / ".env").read_text().split())

    with ExitStack() as stack:
        compose = LocalCompose(tmp_path, secrets | {"COMPOSE_PROFILES": profile}, stack)
        compose.up()

        def run_as(role, *words):
            env = {
                "NATS_URL": f"nats://127.0.0.1:{compose.ports['nats', 4222]}",
                "NATS_USER": role,
                "NATS_PASSWORD": secrets[f"{role.upper().replace('-', '_')}_PASSWORD"],
            }
            done = run_routebook(*words, "--json", env=env)
            assert done.returncode == 0, done.stdout + done.stderr
            return json.loads(done.stdout)

        def whole():
            status = run_as("reader", "status")
            return status["ok"] and status["dispatchers"] == 2 and status

        assert wait_until(whole, timeout_s=90)["durability"]["sync"] == "always"
        assert run_as("producer", "send", "DNS resolution fails")["agent"] == "connectivity"
        console = f"http://127.0.0.1:{compose.ports['console', 8080]}/metrics"
        bearer = {"Authorization": f"Bearer {secrets['ROUTEBOOK_HTTP_TOKEN']}"}
        assert httpx.get(console, timeout=30).status_code == 401
        assert httpx.get(console, headers=bearer, timeout=30).status_code == 200
        storage = run_as("operator", "config")["storage"]
        assert storage == ({"replicas": 3} if profile else {})

        coordinators = [compose.processes[name] for name in ("coordinator", "standby")]
        assert all(each.output.count("routing on words alone") == 1 for each in coordinators)
        next(each for each in coordinators if "leading" in each.output).kill()
        answer = run_as("producer-urgent", "send", "slow connection", "--route", "urgent")
        assert answer["agent"] == "performance"

        replayed = run_as("auditor", "replay")
        assert (replayed["matched"], replayed["caveats"]) == (2, [])
