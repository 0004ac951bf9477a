"""`routebook up`."""

import asyncio
import dataclasses
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import uvloop
from cyclopts import Parameter, validators
from msgspec.structs import replace

from routebook.agents.own_secrets import protecting
from routebook.broker.connection import DEFAULT_PORT, NatsSettings
from routebook.broker.durability import durability_of
from routebook.broker.owner import declared_name
from routebook.cli.logs import start_logging
from routebook.cli.options import NATS, ConfigFile, Message, Nats, Seconds
from routebook.cli.printing import one_line, say, warn
from routebook.schemas.access import AccessFile, load_access
from routebook.schemas.control import Applied, Apply
from routebook.schemas.errors import InvalidInput, Unreachable
from routebook.schemas.hosts import LOOPBACK
from routebook.schemas.subjects import SERVICE_USER, Names
from routebook.services.access.accounts import local_accounts
from routebook.services.local_server import LocalServer, check_loopback, local_server

if TYPE_CHECKING:
    from routebook.services.system import System
    from routebook.services.web.host import Host

_LEASE_WAIT_S = 3.0
_SERVER_CHECK_S = 0.25
_SIGNAL_WAIT_S = 1.0
_FORCED_STOP_S = 3.0

logger = logging.getLogger("routebook")


def up(
    *,
    config: ConfigFile = None,
    data: Path = Path("routebook-data"),
    keys: Path | None = None,
    access: Path | None = None,
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = DEFAULT_PORT,
    host: str = LOOPBACK,
    only: Literal["coordinator", "dispatcher", "http"] | None = None,
    http: str | None = None,
    stop_timeout: Seconds = None,
    by: str | None = None,
    message: Message = "",
    nats: Nats = NATS,
) -> None:
    """Run a coordinator and a dispatcher until stopped, on a NATS server of their own.

    routebook up -c routebook.toml
    routebook up --http 127.0.0.1:8080
    routebook up --nats nats://broker:4222 --only dispatcher

    Given a URL, it starts no server. A second coordinator stands by.
    Once everything runs, it prints a line that starts with "ready".
    Ctrl-C hands running calls over, or waits for them; a second Ctrl-C stops at once.

    Parameters
    ----------
    config
        A routebook.toml to apply, if it has changed. Agents and routes that you have taken out
        of it are removed.
    data
        The folder for the server's streams, and for the task index.
    keys
        The folder of the signing key and the secret, which all coordinators must share.
        Default: keys in the data folder.
    access
        An access.toml: the users who may sign in, and their roles. Without it, other local
        users can send tasks and read Results, and only you can do more.
    port
        The server's port; 0 takes a free one.
    host
        The server's address. Beyond loopback it needs --access, a token, or a user and a password.
    only
        Run just this service.
    http
        Also serve the console, HTTP API, A2A gateway, /healthz and /metrics, at HOST:PORT.
        Beyond loopback it needs --access, or a token in ROUTEBOOK_HTTP_TOKEN.
    stop_timeout
        How long a stop waits for calls that it cannot hand over, such as 30s.
        Default: until they end.
    by
        Who applies the file. Default: your user name.
    message
        Why the file is applied.
    """
    names = Names(nats.namespace)  # refuses a bad one before anything starts
    users = _users(access, names) if access else None
    first = _first_revision(config, by, message) if config else None
    if first and only not in (None, "coordinator"):
        warn(f"{config} is left unapplied: only a coordinator applies a file")
    start_logging()
    with ExitStack() as stack:
        stack.enter_context(protecting([], users.secrets().values() if users else ()))
        web = None
        if http is not None or only == "http":
            web = stack.enter_context(closing(_http_host(http, users)))
        server, settings = None, nats.settings
        if not nats.url:
            starting = _local_server(data, host, port, nats, users)
            server, settings = stack.enter_context(starting)
        elif (host, port) != (LOOPBACK, DEFAULT_PORT):
            warn(f"using the server at {settings.address}; --host and --port do not apply")
        from routebook.services.system import open_system

        services = open_system(
            settings,
            keys or data / "keys",
            first,
            only=only,
            http=web,
            disk=server.log_file.parent if server else None,
            index_folder=data / "index",
        )
        with suppress(asyncio.CancelledError):  # a second signal
            uvloop.run(_serve(services, settings, server, stop_timeout))


@contextmanager
def _local_server(
    data: Path, host: str, port: int, nats: Nats, users: AccessFile | None
) -> Iterator[tuple[LocalServer, NatsSettings]]:
    """Start the server, and also return the settings with which the services sign in to it."""
    sign_in = _sign_in(nats, has_users=bool(users))
    if not (sign_in or users):
        check_loopback(host)
    accounts = None if sign_in else partial(local_accounts, Names(nats.namespace), access=users)
    with local_server(
        data, host=host, port=port, authorization=sign_in, accounts=accounts
    ) as server:
        settings = dataclasses.replace(nats.settings, url=server.url)
        if server.password:
            settings = dataclasses.replace(settings, user=SERVICE_USER, password=server.password)
        yield server, settings


def _users(file: Path, names: Names) -> AccessFile:
    access = load_access(file)
    if access.namespace not in (None, names.namespace):
        raise InvalidInput(
            f"{file} is for the namespace {access.namespace}; add --namespace {access.namespace}"
        )
    return access


def _first_revision(file: Path, by: str | None, message: str) -> Apply:
    from routebook.client.configs import read_config

    message = message or f"routebook up -c {file.name}"
    config = replace(read_config(file), only_if_new=True, by=declared_name(by), message=message)
    return replace(config, file_modified_at=int(file.stat().st_mtime * 1000))


def _http_host(address: str | None, access: AccessFile | None) -> "Host":
    from routebook.services.web.address import DEFAULT_ADDRESS, HttpSettings
    from routebook.services.web.host import Host

    users = access.users.values() if access else ()
    return Host(HttpSettings.read(DEFAULT_ADDRESS if address is None else address, users))


def _sign_in(nats: Nats, *, has_users: bool) -> dict[str, str]:
    """Return the token, or user and password, that the local server requires of every client."""
    given = {"token": nats.token, "user": nats.user, "password": nats.password}
    sign_in = {name: value for name, value in given.items() if value}
    if sign_in and has_users:
        raise InvalidInput(
            "--access says who may sign in to the server that `up` starts; "
            "unset NATS_TOKEN, NATS_USER and NATS_PASSWORD for this command"
        )
    if set(sign_in) not in (set(), {"token"}, {"user", "password"}):
        raise InvalidInput("give the server either a token, or both a user and a password")
    if nats.credentials or nats.tls_ca or nats.tls_cert:
        raise InvalidInput(
            "the server that `up` starts has no TLS and takes no credentials file; "
            "run one that does, and name it with --nats URL"
        )
    return sign_in


async def _serve(
    services: AbstractAsyncContextManager["System"],
    settings: NatsSettings,
    server: LocalServer | None,
    stop_timeout_s: float | None,
) -> None:
    signals = _Signals()
    stop = signals.stop
    supervising = asyncio.create_task(_supervise(server, stop) if server else stop.wait())
    try:
        async with services as system:
            signals.system = system
            announcing = asyncio.create_task(_announce(system, settings))
            try:
                await system.until(stop.wait(), supervising)
            finally:
                announcing.cancel()
            system.stop_timeout_s = stop_timeout_s  # after a failure, the short default applies
            _say_while_stopping("stopping")
    finally:
        supervising.cancel()


class _Signals:
    """The first signal sets `stop`. A second one ends the wait for running calls."""

    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.system: System | None = None
        self._main, loop = asyncio.current_task(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._on_signal)
        # A closing terminal may send SIGHUP twice, so it never counts as a second signal.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            loop.add_signal_handler(signal.SIGHUP, self.stop.set)

    def _on_signal(self) -> None:
        if self.stop.is_set() and self._main:
            if dispatcher := self.system and self.system.dispatcher:
                dispatcher.stop_waiting()
            delay_s = _FORCED_STOP_S if dispatcher else 0
            asyncio.get_running_loop().call_later(delay_s, self._main.cancel)
        self.stop.set()


def _say_while_stopping(text: str) -> None:
    try:
        say(text)
    except OSError:  # the terminal has been closed
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


async def _supervise(server: LocalServer, stop: asyncio.Event) -> None:
    """Keep the server running until the services have stopped. Raises if it dies before that."""
    while True:
        if server.process.poll() is not None:
            # systemd signals the server and this process together, in either order.
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _SIGNAL_WAIT_S)
            if not stop.is_set():
                raise Unreachable(f"nats-server has stopped; its log is {server.log_file}")
            logger.info("starting nats-server again, to store the answers of the running calls")
            await asyncio.to_thread(server.restart)
        elif server.needs_restart():
            logger.warning("the disk has free space again: restarting nats-server")
            await asyncio.to_thread(server.restart)
        await asyncio.sleep(_SERVER_CHECK_S)


async def _announce(system: "System", settings: NatsSettings) -> None:
    say(f"durability: {durability_of(system.app.bus.connection).summary}")
    roles = []
    if coordinator := system.coordinator:
        await coordinator.ready.wait()
        roles.append("coordinator" if coordinator.role == "leader" else "standby coordinator")
        if coordinator.applied:
            _report(coordinator.applied)
    if dispatcher := system.dispatcher:
        # Alone, it may well start before any coordinator does.
        with suppress(TimeoutError):
            await asyncio.wait_for(dispatcher.ready.wait(), None if coordinator else _LEASE_WAIT_S)
        waiting = "" if dispatcher.ready.is_set() else " (waiting for a coordinator)"
        roles.append(f"dispatcher{waiting}")
    doing = [" and ".join(roles)] if roles else []
    if system.http:
        doing.append(f"serving {system.http.url}")
    say(f"ready: {', '.join(doing)} in the namespace {settings.namespace} at {settings.address}")


def _report(applied: Applied) -> None:
    outcome = {
        "applied": "applied as revision {}",
        "unchanged": "the same as revision {}",
        "applied_before": "applied before, so revision {} stays; `routebook apply` applies it anew",
    }[applied.outcome]
    say(f"configuration: {outcome.format(applied.revision)}")
    for change in applied.changes:
        if change.startswith("removed"):
            say(one_line(f"{change}, which the file no longer has"))
    for agent, problem in applied.unread_cards.items():
        say(one_line(f"agent {agent}: its card will be read when it comes up; {problem}"))
