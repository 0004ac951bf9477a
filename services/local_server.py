"""Runs `nats-server` as a child process that cannot outlive this one."""

import fcntl
import json
import logging
import os
import re
import secrets
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from routebook.broker.durability import SYNCING_SINCE, SYNCS_EACH_WRITE
from routebook.broker.owner import listening_host, sharing_password
from routebook.schemas.errors import InvalidInput, Refused, Unreachable
from routebook.schemas.hosts import LOOPBACK, dial_address, is_loopback
from routebook.schemas.limits import MIB
from routebook.services.access.accounts import LOCAL_ACCOUNT

DEBIAN_FOLDER = "/usr/sbin"  # not on an ordinary user's PATH
PASSWORD_FILE = "service.password"
OLDEST_VERSION = (2, 9)
START_TIMEOUT_S = 600  # a large store takes minutes to check after a crash
STOP_TIMEOUT_S = 30
POLL_S = 0.01
_FULL_BYTES = MIB
_ENOUGH_FREE_BYTES = 4 * MIB
_GLOBAL_ACCOUNT = "$G"  # the one account of a server that is given none

logger = logging.getLogger("routebook")

# The shell becomes the server, and leaves a watcher on its standard input. That pipe closes
# however this process ends, `kill -9` included, and the watcher then stops the server.
_STOP_WITH_PARENT = 'exec 3<&0; (read -r _ <&3; kill $$) >/dev/null 2>&1 & exec "$@"'


class LocalServer:
    """A running server. `local_server` makes one."""

    process: "subprocess.Popen[bytes]"
    password: str | None = None  # the service user's, on a server that has accounts

    def __init__(
        self, program: str, log: IO[bytes], host: str, port: int, config: Callable[[int], str]
    ) -> None:
        self._program, self._log, self._host, self._config = program, log, host, config
        self.port, self.log_file = port, Path(log.name)
        self._log_read = 0
        self._was_full = False

    @property
    def url(self) -> str:
        return f"nats://{dial_address(self._host, self.port)}"

    def needs_restart(self) -> bool:
        """Whether the disk was full, which can break the server, and has free space again."""
        with self.log_file.open("rb") as log:
            log.seek(self._log_read)
            new_lines = log.read()
        self._log_read += new_lines.rfind(b"\n") + 1
        free_bytes = shutil.disk_usage(self.log_file).free
        # Check the free space too: on a full disk the server cannot log the error.
        self._was_full |= b"no space left" in new_lines or free_bytes < _FULL_BYTES
        return self._was_full and free_bytes >= _ENOUGH_FREE_BYTES

    def restart(self) -> None:
        self.stop()
        self.start()

    def start(self) -> None:
        # A file keeps secrets off the command line, and is gone once the server has read it.
        config = self.log_file.with_name("server.conf")
        self._log_read, self._was_full = self._log.seek(0, os.SEEK_END), False
        try:
            config.write_text(self._config(self.port), "utf-8")
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", _STOP_WITH_PARENT, "sh", self._program, "--config", str(config)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C must not stop it before the services drain
            )
            address = f"{self._host}:{self.port}"
            self.port = _await_port(self.process, self.log_file, self._log_read, address)
        finally:
            config.unlink(missing_ok=True)

    def stop(self) -> None:
        if hasattr(self, "process"):
            self.process.terminate()
            try:
                self.process.communicate(timeout=STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()


@contextmanager
def local_server(
    data: Path,
    *,
    port: int = 0,
    host: str = LOOPBACK,
    authorization: Mapping[str, str] | None = None,
    accounts: Callable[[str], str] | None = None,
    sync: bool = True,
    program: str | None = None,
    extra_config: str = "",
) -> Iterator[LocalServer]:
    """Run a server with JetStream that stores under `data`. Port 0 takes a free port.

    `authorization` holds a `token`, or a `user` and a `password`, with which a client may do
    everything. Instead, `accounts` may turn the service user's password into configuration that
    limits the other clients. With neither, the server is open to all.
    """
    if not (authorization or accounts):
        check_loopback(host)
    program = program or find_program()
    sync = version_of(program) >= SYNCING_SINCE and sync
    store = data.absolute() / "nats"
    with ExitStack() as stack:
        try:
            data.mkdir(parents=True, exist_ok=True, mode=0o700)
            if {entry.name for entry in data.iterdir()} <= {"nats", "keys"}:
                data.chmod(0o700)  # leave a shared folder, such as /tmp, as it is
            store.mkdir(exist_ok=True)
            store.chmod(0o700)
            log = _lock_folder(store, stack)
            password = _service_password(store) if accounts else None
            _move_streams(store, LOCAL_ACCOUNT if accounts else _GLOBAL_ACCOUNT)
        except OSError as error:
            raise InvalidInput(
                f"cannot keep data in {data}: {error.strerror}; choose another folder with --data"
            ) from None

        _update_reserve_file(store)
        # On a full disk the server would fail to recover its streams, and might damage them.
        if shutil.disk_usage(store).free < _FULL_BYTES:
            raise Refused(f"the disk that holds {data} is full; free some space, and start again")

        if accounts and password:
            extra_config += accounts(password)

        def config(port: int) -> str:
            return _config(store, host, port, authorization, sync) + extra_config

        server = LocalServer(program, log, host, port, config)
        stack.callback(server.stop)
        server.start()
        if password:
            server.password = password
            try:
                stack.enter_context(sharing_password(listening_host(host), server.port, password))
            except OSError as error:
                logger.warning(
                    "cannot write %s (%s), so commands must sign in as the user service, "
                    "with the password in %s",
                    *(error.filename, error.strerror, store / PASSWORD_FILE),
                )
        yield server


def check_loopback(host: str) -> None:
    """Refuse any host but loopback, for a server that admits clients without credentials."""
    if not is_loopback(host):
        raise InvalidInput(
            f"anyone who can reach {host} could send tasks and read every Result; give --access "
            "FILE, or set NATS_TOKEN, or NATS_USER and NATS_PASSWORD, or listen on 127.0.0.1"
        )


def _service_password(store: Path) -> str:
    """Return the data folder's service password. It never changes, so programs can keep it."""
    file = store / PASSWORD_FILE
    file.touch(mode=0o600)
    try:
        password = file.read_text("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InvalidInput(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if not password:
        file.write_text(password := secrets.token_urlsafe(32))
    return password


def _move_streams(store: Path, account: str) -> None:
    """Move the streams into the folder of `account`, which depends on how clients sign in."""
    [other] = {_GLOBAL_ACCOUNT, LOCAL_ACCOUNT} - {account}
    source, target = (store / "jetstream" / name / "streams" for name in (other, account))
    if not any(source.glob("*")):
        return
    if any(target.glob("*")):
        raise InvalidInput(
            f"both {source} and {target} hold streams, as after copying one data folder over "
            "another; move away the one that you do not want"
        )
    target.parent.mkdir(exist_ok=True)
    source.rename(target)


def _update_reserve_file(store: Path) -> None:
    """Keep a file that is deleted on a full disk, so that `up` can still start and erase."""
    reserve, free_bytes = store / "reserve", shutil.disk_usage(store).free
    if free_bytes < _ENOUGH_FREE_BYTES:
        reserve.unlink(missing_ok=True)
    elif free_bytes > 4 * _ENOUGH_FREE_BYTES and not reserve.exists():
        with suppress(OSError):
            # Random bytes, so that no disk compresses them.
            reserve.write_bytes(os.urandom(_ENOUGH_FREE_BYTES))


def find_program() -> str:
    if program := shutil.which("nats-server") or shutil.which("nats-server", path=DEBIAN_FOLDER):
        return program
    raise Unreachable(
        "nats-server is not installed; get it with `brew install nats-server`, "
        "`sudo apt install nats-server` or from https://nats.io/download/, "
        "or give `routebook up` a running one with --nats URL"
    )


def version_of(program: str) -> tuple[int, ...]:
    output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout.strip()
    version = tuple(map(int, re.findall(r"\d+", output)[:3]))
    if version < OLDEST_VERSION:
        raise Unreachable(f"{program} is {output!r}; install nats-server 2.10 or later")
    return version


def _lock_folder(store: Path, stack: ExitStack) -> IO[bytes]:
    """Lock the folder for this process, and return the server's log file.

    The server inherits the log with its lock, so the lock shows when an earlier one has gone.
    """
    if not _lock(stack.enter_context((store / "owner.lock").open("ab"))):
        raise InvalidInput(
            f"another `routebook up` is using {store.parent}; stop it, choose another folder "
            "with --data, or join its server with --nats URL"
        )
    log = stack.enter_context((store / "server.log").open("ab"))
    deadline = time.monotonic() + STOP_TIMEOUT_S
    while not _lock(log):
        if time.monotonic() > deadline:
            raise InvalidInput(
                f"an earlier nats-server still uses {store}; its id is in {log.name}"
            )
        time.sleep(POLL_S)
    return log


def _lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _config(
    store: Path, host: str, port: int, authorization: Mapping[str, str] | None, sync: bool
) -> str:
    # The server's own limit would stop every stream at once; the coordinator stops new tasks first.
    jetstream = {"store_dir": str(store), "max_file_store": shutil.disk_usage(store).total}
    settings = {
        "server_name": "routebook-local" + (SYNCS_EACH_WRITE if sync else ""),
        "host": host,
        "port": port or -1,
        "jetstream": jetstream | ({"sync_interval": "always"} if sync else {}),
    } | ({"authorization": dict(authorization)} if authorization else {})
    return "".join(
        f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items()
    )


def _await_port(process: "subprocess.Popen[bytes]", log: Path, start: int, address: str) -> int:
    deadline = time.monotonic() + START_TIMEOUT_S
    output = ""
    with log.open(encoding="utf-8", errors="replace") as lines:
        lines.seek(start)
        while time.monotonic() < deadline:
            ended = process.poll() is not None
            output += lines.read()
            if listening := re.search(r"Listening for client connections on \S+:(\d+)\n", output):
                return int(listening[1])
            if ended:
                break
            time.sleep(POLL_S)
    if "address already in use" in output:
        raise InvalidInput(
            f"{address} is in use; choose another port with --port, "
            f"or, if that is a NATS server, use it with --nats nats://{address}"
        )
    last_line = output.strip().rpartition("\n")[2]
    raise Unreachable(f"nats-server did not start: {last_line} (its log is {log})")
