"""`access.toml`: the users of a namespace, and their roles. It is not part of a revision."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from routebook.schemas.config_tables import key_at, load_toml, read_table
from routebook.schemas.config_values import NOT_IN_FILE, SubjectName, Variable
from routebook.schemas.errors import InvalidConfig, InvalidInput
from routebook.schemas.subjects import SERVICE_USER, Names, Sender

USERS = 1_000
ANONYMOUS_USER = "anonymous"  # a client without credentials, where there is no access file

Role = Literal["producer", "reader", "reviewer", "auditor", "operator"]


class User(Struct, frozen=True):
    name: Annotated[str, NOT_IN_FILE]
    role: Role
    secret_env: Variable  # holds the NATS password, which is also the HTTP bearer token
    routes: tuple[SubjectName, ...] | None = None  # None: every route

    def mistake(self) -> str | None:
        if self.name in (SERVICE_USER, ANONYMOUS_USER):
            return "has a name that Routebook uses itself; choose another"
        if self.routes is not None and self.role != "producer":
            return f"has routes, which only a producer has; a {self.role} sees every route"
        if self.routes == ():
            return "has no routes; name one, or leave the key out to allow every route"
        return None

    def secret(self) -> str:
        return os.environ.get(self.secret_env, "").strip()

    @property
    def sender(self) -> Sender:
        return Sender(self.name, self.role == "producer")


class AccessFile(Struct, frozen=True):
    users: Annotated[dict[SubjectName, User], Meta(max_length=USERS)] = {}
    namespace: str | None = None  # None: the one that the command is given
    service_secret_env: Variable = "SERVICE_PASSWORD"  # not used by the server that `up` starts

    def secrets(self) -> dict[str, str]:
        """Read each user's secret from the environment, and return them by user name."""
        owners: dict[str, str] = {}
        for name, user in self.users.items():
            key = key_at("users", name, "secret_env")
            if not (secret := user.secret()):
                raise InvalidConfig(f"{key} is {user.secret_env}, which is not set; export it")
            if not (secret.isascii() and secret.isprintable()):
                raise InvalidConfig(f"{key} is {user.secret_env}; put one line of ASCII in it")
            if (owner := owners.setdefault(secret, name)) != name:
                raise InvalidConfig(f"{key} holds the secret of {owner} too; give each its own")
        return {name: secret for secret, name in owners.items()}


def load_access(path: Path) -> AccessFile:
    return load_toml(path, _parse)


def _parse(written: Mapping[str, Any], folder: Path) -> AccessFile:
    file = read_table(AccessFile, written, folder, lambda name: {"name": name})
    if not file.users:
        raise InvalidConfig(
            'users is missing; add a table such as [users.me] with role = "operator"'
        )
    try:
        if file.namespace is not None:
            Names(file.namespace)  # which checks it
    except InvalidInput as error:
        raise InvalidConfig(str(error)) from None
    owners = {file.service_secret_env: "service_secret_env"}
    for name, user in file.users.items():
        key = key_at("users", name, "secret_env")
        if (owner := owners.setdefault(user.secret_env, key)) != key:
            raise InvalidConfig(f"{key} is the same as {owner}; give each user its own")
    return file
