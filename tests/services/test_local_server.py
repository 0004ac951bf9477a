import socket
import stat
import subprocess
import sys
from pathlib import Path

import nats
import pytest

from routebook.broker.durability import durability_of
from routebook.schemas.errors import InvalidInput, Unreachable
from routebook.services import local_server as module
from routebook.services.local_server import local_server
from tests.support.waiting import wait_until


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_data_is_private_synced_and_outlives_the_server(tmp_path):
    data = tmp_path / 'a "données" folder'
    with local_server(data) as server:
        async with await nats.connect(server.url) as client:
            await client.jetstream().add_stream(name="KEPT", subjects=["kept"])
            await client.jetstream().publish("kept", b"still here")
            assert durability_of(client).sync == "always"
    assert not listens(server.port)
    assert stat.S_IMODE(data.stat().st_mode) == 0o700
    with local_server(data, sync=False) as server:
        async with await nats.connect(server.url) as client:
            assert (await client.jetstream().get_msg("KEPT", 1)).data == b"still here"
            assert durability_of(client).sync == "unknown"


def test_a_folder_and_a_port_serve_one_server(tmp_path):
    with local_server(tmp_path / "a") as first:
        with (
            pytest.raises(InvalidInput, match="another `routebook up`"),
            local_server(tmp_path / "a"),
        ):
            pass
        with (
            pytest.raises(InvalidInput, match=f"{first.port} is in use"),
            local_server(tmp_path / "b", port=first.port),
        ):
            pass
        assert listens(first.port)


def test_a_killed_owner_takes_its_server_along(tmp_path):
    program = (
        "import pathlib, sys\n"
        "from routebook.services.local_server import local_server\n"
        "with local_server(pathlib.Path(sys.argv[1])) as server:\n"
        "    print(server.port, flush=True)\n"
        "    input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        port = int(owner.stdout.readline())
        owner.kill()
    wait_until(lambda: not listens(port))
    with local_server(tmp_path, port=port):
        assert listens(port)


def test_other_addresses_need_credentials(tmp_path):
    with pytest.raises(InvalidInput, match="NATS_TOKEN"), local_server(tmp_path, host="0.0.0.0"):
        pass


async def test_a_secret_is_enforced_and_left_nowhere(tmp_path):
    token = 'hush $HOME "x" \\ é'
    with local_server(tmp_path, authorization={"token": token}) as server:
        await (await nats.connect(server.url, token=token)).close()
        with pytest.raises(nats.errors.Error, match="Authorization"):
            await nats.connect(server.url, allow_reconnect=False)
        assert "hush" not in str(server.process.args)
        assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"hush" in f.read_bytes()]


def test_a_missing_program_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(module, "DEBIAN_FOLDER", str(tmp_path))
    with pytest.raises(Unreachable, match="brew install nats-server"), local_server(tmp_path):
        pass


def test_a_file_is_no_data_folder():
    with pytest.raises(InvalidInput, match="cannot keep data in"), local_server(Path(__file__)):
        pass
