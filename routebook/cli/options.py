"""Options that commands share.

A command takes `*, json: Json = False, since: Since = None, nats: Nats = NATS`.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter, Token

from routebook.broker.connection import DEFAULT_URL, NatsSettings
from routebook.client.asynchronous import Client, open_client
from routebook.schemas.clock import parse_duration, parse_moment
from routebook.schemas.errors import InvalidInput
from routebook.schemas.subjects import DEFAULT_NAMESPACE


def _past(_: object, tokens: Sequence[Token]) -> datetime:
    return parse_moment(tokens[0].value)


def _future(_: object, tokens: Sequence[Token]) -> datetime:
    return parse_moment(tokens[0].value, "ahead")


def _seconds(_: object, tokens: Sequence[Token]) -> float:
    text = tokens[0].value
    return parse_duration(f"{text}s" if text[-1:].isdigit() else text).total_seconds()


_TIMES = "2h (ago), 2030-01-31 (local midnight) or 2030-01-31T17:00:00Z."

Json = Annotated[bool, Parameter(help="Print JSON, one object a line.", show_default=False)]
Since = Annotated[datetime | None, Parameter(converter=_past, help=f"From this time: {_TIMES}")]
Until = Annotated[datetime | None, Parameter(converter=_past, help=f"Before this time: {_TIMES}")]
ID = Parameter(name="ID", help="The task's id.")
ConfigFile = Annotated[Path | None, Parameter(alias="-c")]
Checkpoints = Annotated[list[Path] | None, Parameter(name="--checkpoint")]
Message = Annotated[str, Parameter(alias="-m", show_default=False)]
Namespace = Annotated[str, Parameter(env_var="ROUTEBOOK_NAMESPACE")]
Deadline = Annotated[datetime | None, Parameter(converter=_future)]
Seconds = Annotated[float | None, Parameter(converter=_seconds)]  # typed as 30, 30s or 5m


@Parameter(name="*", group=Group("NATS", sort_key=99))
@dataclass(frozen=True, kw_only=True)
class Nats:
    """Where NATS is, and how to sign in.

    Parameters
    ----------
    url
        The server, or several with commas between. Default: nats://127.0.0.1:4222.
    namespace
        The first word of every subject. Each namespace is a Routebook of its own.
    credentials
        A NATS credentials file (a JWT and its seed).
    token
        A token. Prefer the variable: other users can read a command line.
    user
        A user name.
    password
        That user's password. Prefer the variable.
    tls_ca
        The certificate of a private CA.
    tls_cert
        A client certificate.
    tls_key
        That certificate's key.
    js_domain
        The JetStream domain that holds the streams, when connecting through a leaf node.
    """

    url: Annotated[str | None, Parameter(name="--nats", env_var="NATS_URL")] = field(
        default=None, repr=False
    )
    namespace: Namespace = DEFAULT_NAMESPACE
    credentials: Annotated[Path | None, Parameter(alias="--creds", env_var="NATS_CREDS")] = None
    token: Annotated[str | None, Parameter(env_var="NATS_TOKEN")] = field(default=None, repr=False)
    user: Annotated[str | None, Parameter(env_var="NATS_USER")] = None
    password: Annotated[str | None, Parameter(env_var="NATS_PASSWORD")] = field(
        default=None, repr=False
    )
    tls_ca: Annotated[Path | None, Parameter(env_var="NATS_CA")] = None
    tls_cert: Annotated[Path | None, Parameter(env_var="NATS_CERT")] = None
    tls_key: Annotated[Path | None, Parameter(env_var="NATS_KEY")] = None
    js_domain: Annotated[str | None, Parameter(env_var="NATS_JS_DOMAIN")] = None

    @property
    def settings(self) -> NatsSettings:
        """These options as the settings that `open_bus` and the services take."""
        given = asdict(self) | {"url": self.url or DEFAULT_URL}
        return NatsSettings(creds=given.pop("credentials"), **given)

    def connect(self) -> AbstractAsyncContextManager[Client]:
        return open_client(self.settings)


NATS = Nats()


def person_in(user_id: str | None, nats: Nats) -> tuple[str | None, Nats]:
    """Return the person whom `--user-id` or `--user` names, and how to sign in.

    `--user` is also the option for a NATS user, and stays that where it goes with a password.
    """
    signs_in_as = os.environ.get("NATS_USER")
    if user_id == "" or (nats.user == "" and signs_in_as != ""):
        raise InvalidInput("the user is empty; give the user_id that the person's tasks have")
    password_has_user = signs_in_as and nats.password == os.environ.get("NATS_PASSWORD")
    if user_id or nats.user in (None, "", signs_in_as) or (nats.password and not password_has_user):
        return user_id, nats
    return nats.user, replace(nats, user=signs_in_as or None)
