"""A throw-away PostgreSQL on loopback. Its default settings sync each commit."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from bench.system import running


def programs():
    initdb = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if not initdb:
        sys.exit("the benchmark needs PostgreSQL: install it, or put its initdb on PATH")
    return Path(initdb).resolve().parent


@contextmanager
def postgres():
    """Gives its URL and its process."""
    with tempfile.TemporaryDirectory() as data, socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
        spare.close()
        options = {"cwd": data, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # as whom it will not run
            shutil.chown(data, options.setdefault("user", "nobody"))
        making = [programs() / "initdb", "--no-sync", "--auth=trust", "--username=bench", data]
        subprocess.run(making, check=True, stdout=subprocess.DEVNULL, **options)
        address = ["-h", "127.0.0.1", "-p", port]
        with running(
            [programs() / "postgres", "-D", data, "-k", "", *address], **options
        ) as server:
            while subprocess.call([programs() / "pg_isready", "--quiet", *address]):
                if server.poll() is not None:
                    sys.exit("PostgreSQL did not start")
                time.sleep(0.1)
            yield f"postgresql://bench:none@127.0.0.1:{port}", psutil.Process(server.pid)
