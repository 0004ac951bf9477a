"""`routebook up`."""

import asyncio
import dataclasses
import logging
import os
import signal
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import uvloop
from cyclopts import Parameter, validators
from msgspec.structs import replace

from routebook.broker.connection import NatsSettings
from routebook.broker.durability import durability_of
from routebook.cli.logs import start_logging
from routebook.cli.options import NATS, Nats
from routebook.cli.printing import one_line, say, warn
from routebook.schemas.control import Applied, Apply
from routebook.schemas.errors import InvalidInput, Unreachable
from routebook.schemas.hosts import LOOPBACK
from routebook.schemas.subjects import Names
from routebook.services.local_server import LocalServer, local_server

if TYPE_CHECKING:
    from routebook.services.system import System
    from routebook.services.web.host import Host

DEFAULT_PORT = 4222
_LEASE_WAIT_S = 3.0
_SERVER_CHECK_S = 0.25

logger = logging.getLogger("routebook")


def up(
    *,
    config: Annotated[Path | None, Parameter(alias="-c")] = None,
    data: Path = Path("routebook-data"),
    keys: Path | None = None,
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = DEFAULT_PORT,
    host: str = LOOPBACK,
    only: Literal["coordinator", "dispatcher", "http"] | None = None,
    http: str | None = None,
    by: str | None = None,
    message: Annotated[str, Parameter(alias="-m", show_default=False)] = "",
    nats: Nats = NATS,
) -> None:
    """Run a coordinator and a dispatcher until stopped, on a NATS server of their own.

    routebook up -c routebook.toml
    routebook up --http 127.0.0.1:8080
    routebook up --nats nats://broker:4222 --only dispatcher

    Given a URL, it starts no server. A second coordinator stands by.
    It prints a line that starts with "ready" once it is.
    Ctrl-C finishes or hands on running calls; a second one stops at once.

    Parameters
    ----------
    config
        A routebook.toml to apply, unless it has been applied before.
    data
        The folder for the server's streams.
    keys
        The folder of the signing key and the secret, which all coordinators must share.
        Default: keys in the data folder.
    port
        The server's port; 0 takes a free one.
    host
        The server's address. Beyond loopback it needs a token, or a user and a password.
    only
        Run just this service.
    http
        Also serve the console, the A2A front door, /healthz and /metrics, at HOST:PORT.
        Beyond loopback it needs a token in ROUTEBOOK_HTTP_TOKEN.
    by
        Who applies the file. Default: your user name.
    message
        Why the file is applied.
    """
    Names(nats.namespace)  # refuses a bad one before anything starts
    first = _first_revision(config, by, message) if config else None
    if first and only not in (None, "coordinator"):
        warn(f"{config} is left unapplied: only a coordinator applies a file")
    start_logging()
    with ExitStack() as stack:
        web = None
        if http is not None or only == "http":
            web = stack.enter_context(closing(_http_host(http)))
        server, settings = None, nats.settings
        if nats.url:
            if (host, port) != (LOOPBACK, DEFAULT_PORT):
                warn(f"using the server at {settings.address}; --host and --port do not apply")
        else:
            server = stack.enter_context(
                local_server(data, host=host, port=port, authorization=_sign_in(nats))
            )
            settings = dataclasses.replace(settings, url=server.url)
        with suppress(asyncio.CancelledError):  # a second signal
            uvloop.run(_serve(settings, keys or data / "keys", first, only, server, web))


def _first_revision(file: Path, by: str | None, message: str) -> Apply:
    from routebook.client.configs import read_config

    by = os.environ.get("USER", "") if by is None else by
    message = message or f"routebook up -c {file.name}"
    return replace(read_config(file), only_if_new=True, by=by, message=message)


def _http_host(address: str | None) -> "Host":
    from routebook.services.web.address import DEFAULT_ADDRESS, HttpSettings
    from routebook.services.web.host import Host

    return Host(HttpSettings.read(DEFAULT_ADDRESS if address is None else address))


def _sign_in(nats: Nats) -> dict[str, str]:
    """What the local server asks of every client, this one included."""
    given = {"token": nats.token, "user": nats.user, "password": nats.password}
    sign_in = {name: value for name, value in given.items() if value}
    if set(sign_in) not in (set(), {"token"}, {"user", "password"}):
        raise InvalidInput("give the server either a token, or both a user and a password")
    if nats.credentials or nats.tls_ca or nats.tls_cert:
        raise InvalidInput(
            "the server that `up` starts has no TLS and takes no credentials file; "
            "run one that does, and name it with --nats URL"
        )
    return sign_in


async def _serve(
    settings: NatsSettings,
    keys: Path,
    first: Apply | None,
    only: str | None,
    server: LocalServer | None,
    http: "Host | None",
) -> None:
    from routebook.services.system import open_system

    stop = _stop_on_signals()
    disk = server.log_file.parent if server else None
    async with open_system(settings, keys, first, only=only, http=http, disk=disk) as system:
        announcing = asyncio.create_task(_announce(system, settings))
        try:
            await system.until(_told_to_stop(stop, server))
        finally:
            announcing.cancel()
        say("stopping")


def _stop_on_signals() -> asyncio.Event:
    stop, main = asyncio.Event(), asyncio.current_task()
    assert main
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: main.cancel() if stop.is_set() else stop.set()
        )
    return stop


async def _told_to_stop(stop: asyncio.Event, server: LocalServer | None) -> None:
    while not stop.is_set():
        if server and server.process.poll() is not None:
            raise Unreachable(f"nats-server has stopped; its log is {server.log_file}")
        if server and server.needs_restart():
            logger.warning("the disk was full and has room again: restarting nats-server")
            await asyncio.to_thread(server.restart)
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _SERVER_CHECK_S)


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
    for agent, problem in applied.unread_cards.items():
        say(one_line(f"agent {agent}: its card will be read when it comes up; {problem}"))
