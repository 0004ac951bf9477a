"""Writes the `accounts` block with which a NATS server enforces the roles.

Permissions alone cannot keep a user out of the log: NATS publishes a reply, or a push consumer's
messages, on any subject that the user names in its own account. So the streams and the services
have one account, and each user has another, which imports only what the role allows. The imports
also append the user's name to each task's and each control request's subject.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from routebook.schemas.access import ANONYMOUS_USER, AccessFile, User
from routebook.schemas.errors import InvalidConfig
from routebook.schemas.subjects import DEFAULT_NAMESPACE, DEFAULT_ROUTE, SERVICE_USER, Names
from routebook.services.access.roles import RIGHTS, Rights

LOCAL_ACCOUNT = "ROUTEBOOK"  # holds the streams on the server that `up` starts

# Every account has a JetStream API of its own, so calls are mapped to this prefix and imported.
_IMPORTED_API = "_JS"
_PROXIED_CONSUMER_CALLS = ("CONSUMER.CREATE.>", "CONSUMER.DURABLE.CREATE.>", "CONSUMER.INFO.>")
_NOT_FOR_ANONYMOUS = ("control", "stored", "progress", "results", "decisions", "notes", "internal")


class _Variable(str):
    """The name of an environment variable that the NATS server reads."""


def local_accounts(names: Names, service_password: str, access: AccessFile | None) -> str:
    """Return the configuration for the server that `up` starts, with the passwords in it."""
    service = {"user": SERVICE_USER, "password": service_password}
    if access:
        passwords = access.secrets()
        return _text(_accounts(LOCAL_ACCOUNT, names, service, access.users.values(), passwords))
    accounts = _accounts(LOCAL_ACCOUNT, names, service, (), {})
    accounts[f"{LOCAL_ACCOUNT}_{ANONYMOUS_USER}"] = _anonymous_account(names)
    return f"{_text(accounts)}no_auth_user: {ANONYMOUS_USER}\n"


def server_accounts(files: Iterable[tuple[Names, AccessFile]]) -> str:
    """Return the configuration for another server, which reads passwords from its environment."""
    accounts: dict[str, Any] = {}
    namespace_of: dict[str, str] = {}  # by user
    for names, access in files:
        if (home := names.namespace.upper()) in accounts:
            raise InvalidConfig(
                f"two files are for the namespace {names.namespace}; "
                'start each with a line such as namespace = "my-team"'
            )
        service_name = service_user(names)
        for name in (service_name, *access.users):
            if name in namespace_of:
                raise InvalidConfig(
                    f"users.{name} is in the namespaces {namespace_of[name]} and "
                    f"{names.namespace}; a NATS server needs a different name for each user"
                )
            namespace_of[name] = names.namespace
        service = {"user": service_name, "password": _Variable(access.service_secret_env)}
        passwords = {name: _Variable(user.secret_env) for name, user in access.users.items()}
        accounts |= _accounts(home, names, service, access.users.values(), passwords)
    _check_variables(accounts)
    return _text(accounts)


def service_user(names: Names) -> str:
    is_default = names.namespace == DEFAULT_NAMESPACE
    return SERVICE_USER if is_default else f"{SERVICE_USER}-{names.namespace}"


def _check_variables(accounts: Mapping[str, Any]) -> None:
    owners: dict[str, str] = {}
    for account in accounts.values():
        [login] = account["users"]
        if (owner := owners.setdefault(login["password"], login["user"])) != login["user"]:
            raise InvalidConfig(
                f"{owner} and {login['user']} both have the password in {login['password']}; "
                "give each file its own secret_env and service_secret_env variables"
            )


def _accounts(
    home: str,
    names: Names,
    service: Mapping[str, str],
    users: Iterable[User],
    passwords: Mapping[str, str],
) -> dict[str, Any]:
    """Return the account `home`, which holds the namespace, and an account for each user."""
    # Keep this list short: the server remembers such a request for minutes.
    several_replies = (names.control(">"), "$JS.API.CONSUMER.MSG.NEXT.>", "$JS.API.DIRECT.GET.>")
    one_reply = (
        *(names.tasks(), names.tasks(">"), names.jetstream_proxy("*", "*", ">")),
        *("$JS.API.INFO", "$JS.API.STREAM.>", "$JS.API.CONSUMER.DELETE.>", "$JS.ACK.>", "$JS.FC.>"),
    )
    exports = [
        *({"service": subject, "response_type": "stream"} for subject in several_replies),
        *({"service": subject} for subject in one_reply),
        {"stream": f"{names.namespace}.>"},
    ]
    accounts: dict[str, Any] = {home: {"jetstream": "enabled", "users": [service]}}
    for user in users:
        imports = _user_imports(home, names, user)
        login = {"user": user.name, "password": passwords[user.name]}
        accounts[f"{home}_user_{user.name}"] = imports.account(login, {"allow": imports.allowed})
    accounts[home]["exports"] = exports
    return accounts


class _Imports:
    """What one user's account takes from the account that holds the namespace."""

    def __init__(self, home: str) -> None:
        self._home = home
        self._imports: list[dict[str, object]] = []
        self._mappings: dict[str, str] = {}
        self.allowed: list[str] = []

    def publish(self, subject: str, arrives_on: str) -> None:
        self._add("service", arrives_on, subject)
        self.allowed.append(subject)

    def subscribe(self, subject: str, published_on: str) -> None:
        self._add("stream", published_on, subject)

    def jetstream(self, path: str, arrives_on: str | None = None) -> None:
        """Allow calls to `$JS.API.<path>`."""
        parts = path.split("*")
        numbered = "".join(f"{{{{wildcard({n})}}}}{part}" for n, part in enumerate(parts[1:], 1))
        self._mappings[f"$JS.API.{path}"] = f"{_IMPORTED_API}.{parts[0]}{numbered}"
        self.publish(f"{_IMPORTED_API}.{path}", arrives_on or f"$JS.API.{path}")

    def account(self, login: Mapping[str, str], may_publish: object) -> dict[str, object]:
        """Return the account.

        Its imports limit the user; permissions only make a refusal visible.
        """
        user = {**login, "permissions": {"publish": may_publish}}
        return {"users": [user], "mappings": self._mappings, "imports": self._imports}

    def _add(self, kind: str, theirs: str, ours: str) -> None:
        renamed = {} if ours == theirs else {"to": ours}
        self._imports.append({kind: {"account": self._home, "subject": theirs}, **renamed})


def _user_imports(home: str, names: Names, user: User) -> _Imports:
    rights, imports, suffix = RIGHTS[user.role], _Imports(home), user.sender.suffix
    for route in dict.fromkeys(user.routes or (DEFAULT_ROUTE, "*")) if rights.sends_tasks else ():
        in_full = f"{names.tasks()}.{route}"
        imports.publish(names.tasks(route), in_full + suffix)
    for verb in rights.verbs:
        imports.publish(names.control(verb), names.control(verb) + suffix)
    if rights.reads == "own results":
        for subject in (names.stored("*"), names.progress("*")):
            imports.subscribe(subject, names.for_producer(user.name, subject))
        path = "STREAM.MSG.GET.*"
        imports.jetstream(path, names.jetstream_proxy(user.role, user.name, path))
    else:
        _import_reading(imports, names, user.role, user.name, rights)
    return imports


def _anonymous_account(names: Names) -> dict[str, object]:
    """Return the account for clients without credentials, who may also use their own subjects."""
    imports = _Imports(LOCAL_ACCOUNT)
    for subject in (names.tasks(), names.tasks("*")):
        imports.publish(subject, subject)
    _import_reading(imports, names, ANONYMOUS_USER, ANONYMOUS_USER, RIGHTS[ANONYMOUS_USER])
    ours = [
        names.log,
        names.tasks("*.>"),
        names.children(">"),
        *(f"{names.namespace}.{word}.>" for word in _NOT_FOR_ANONYMOUS),
    ]
    return imports.account({"user": ANONYMOUS_USER}, {"deny": [*ours, "$JS.API.>", "$O.>"]})


def _import_reading(imports: _Imports, names: Names, role: str, user: str, rights: Rights) -> None:
    for live in (names.stored("*"), names.progress("*"), names.results("*"), names.decisions("*")):
        imports.subscribe(live, live)
    for path in ("INFO", "STREAM.NAMES"):
        imports.jetstream(path)
    for stream in rights.streams(names):
        for call in ("STREAM.INFO", "STREAM.MSG.GET", "DIRECT.GET"):
            imports.jetstream(f"{call}.{stream}")
        imports.jetstream(f"DIRECT.GET.{stream}.>")
        for call in ("CONSUMER.MSG.NEXT", "CONSUMER.DELETE"):
            imports.jetstream(f"{call}.{stream}.*")
    for path in _PROXIED_CONSUMER_CALLS:
        imports.jetstream(path, names.jetstream_proxy(role, user, path))
    for replies in ("$JS.ACK.>", "$JS.FC.>"):
        imports.publish(replies, replies)
    imports.subscribe("_INBOX.>", names.pushed(user, "_INBOX.>"))


def _text(accounts: Mapping[str, Any]) -> str:
    return f"accounts: {_format(accounts, 0)}\n"


def _format(value: object, depth: int) -> str:
    """Format a value as JSON that NATS reads, with one import to a line and variables unquoted."""
    if isinstance(value, _Variable):
        return f"${value}"
    if isinstance(value, Mapping):
        opening, closing = "{}"
        items = [f"{json.dumps(key)}: {_format(each, depth + 1)}" for key, each in value.items()]
    elif isinstance(value, list):
        opening, closing = "[]"
        items = [_format(each, depth + 1) for each in value]
    else:
        return json.dumps(value, ensure_ascii=False)
    if depth > 2:
        return f"{opening}{', '.join(items)}{closing}"
    indent = "\n" + "  " * depth
    return opening + "".join(f"{indent}  {item}" for item in items) + indent + closing
