"""`routebook apply`, `remove-agent`, `config` and `access`."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import to_builtins
from msgspec.structs import replace

from routebook.broker.connection import open_bus
from routebook.cli.options import NATS, Json, Message, Namespace, Nats
from routebook.cli.printing import one_line, print_json, say, warn
from routebook.client.configs import read_config, with_live_cards
from routebook.routing import revisions
from routebook.routing.differences import describe
from routebook.schemas.config import config_toml
from routebook.schemas.control import Applied, Apply
from routebook.schemas.subjects import DEFAULT_NAMESPACE, Names
from routebook.store.examples import configured_agents
from routebook.store.states import load_state


async def apply(
    file: Path,
    /,
    *,
    prune: bool = False,
    dry_run: bool = False,
    by: str | None = None,
    message: Message = "",
    json: Json = False,
    nats: Nats = NATS,
) -> None:
    """Put a file's agents and routes in force, as one revision in the log.

    routebook apply routebook.toml --dry-run
    routebook apply routebook.toml -m "Add the billing agent"

    Parameters
    ----------
    file
        A routebook.toml. Each agent or route in it replaces the one of that name.
    prune
        Also remove every agent, route and setting that the file leaves out.
    dry_run
        Show what would change, and which recent tasks would have moved. Change nothing.
    by
        Who makes the change. Default: your user name.
    message
        Why. This and --by stay in the log permanently.
    """
    wanted = replace(read_config(file), prune=prune)
    if dry_run:
        return await _preview(wanted, json=json, nats=nats)
    async with nats.connect() as book:
        applied = await book.apply(wanted, prune=prune, by=by, message=message)
    return _print_applied(applied, json=json)


async def remove_agent(
    name: str,
    /,
    *,
    by: str | None = None,
    message: Message = "",
    json: Json = False,
    nats: Nats = NATS,
) -> None:
    """Remove an agent, as one revision in the log.

    routebook remove-agent billing -m "Replaced by billing-v2"

    Its running calls finish, and the tasks that wait for it are routed again.

    Parameters
    ----------
    name
        The agent, as `routebook agents` lists it.
    by
        Who makes the change. Default: your user name.
    message
        Why. This and --by stay in the log permanently.
    """
    async with nats.connect() as book:
        _print_applied(await book.remove_agent(name, by=by, message=message), json=json)


def _print_applied(applied: Applied, *, json: bool) -> None:
    if json:
        return print_json(applied)
    if applied.outcome == "applied":
        say(f"Applied revision {applied.revision}:")
    else:
        say(f"Nothing changed; revision {applied.revision} stays in force.")
    return _print_changes(applied.changes, applied.unread_cards)


async def _preview(wanted: Apply, *, json: bool, nats: Nats) -> None:
    from routebook.cli.what_if import print_what_if
    from routebook.replay.sources import LiveLog
    from routebook.replay.what_if import what_if_lately

    async with open_bus(nats.settings) as bus:
        registry = (await load_state(bus)).registry
        wanted, unread_cards = await with_live_cards(wanted, registry)
        after = revisions.applied(registry, wanted)
        effect = await what_if_lately(LiveLog(bus), after)
    changes = describe(registry, after)
    if json:
        outcome = {"revision": registry.revision, "outcome": "dry_run", **to_builtins(effect)}
        return print_json({**outcome, "changes": changes, "unread_cards": unread_cards})
    verdict = "would make these changes to" if changes else "would change nothing in"
    say(one_line(f"The file {verdict} revision {registry.revision}{':' if changes else '.'}"))
    _print_changes(changes, unread_cards)
    if changes:
        say("\nTried on recent traffic:")
        print_what_if(effect)
    return None


def _print_changes(changes: list[str], unread_cards: Mapping[str, str]) -> None:
    for change in changes:
        say(f"  {one_line(change)}")
    for agent, problem in unread_cards.items():
        warn(one_line(f"The card of {agent} will be read when it comes up: {problem}"))


def access(file: Path, /, *more: Path, namespace: Namespace = DEFAULT_NAMESPACE) -> None:
    """Print the users of an access.toml as configuration for your own NATS server.

    routebook access access.toml > access.conf
    routebook access sales.toml support.toml > access.conf

    Include the output in the server's configuration. It holds no secret: the server reads each
    from the environment variable that the file names.

    Parameters
    ----------
    file
        An access.toml.
    more
        A file for each other namespace on that server. Each then has its own `namespace` key.
    namespace
        The namespace of a file that names none.
    """
    from routebook.schemas.access import load_access
    from routebook.services.access.accounts import server_accounts

    files = map(load_access, (file, *more))
    text = server_accounts((Names(each.namespace or namespace), each) for each in files)
    say("# Written by `routebook access`. NATS parses the value of each variable, so put")
    say("# quotes inside it, as in: export SERVICE_PASSWORD='\"s3cret\"'")
    say(text, end="")


async def config(*, json: Json = False, nats: Nats = NATS) -> None:
    """Print the agents and routes in force, as a file that `apply` reads.

    routebook config > routebook.toml
    """
    if json:
        async with nats.connect() as book:
            return print_json(await book.config())
    async with open_bus(nats.settings) as bus:
        registry = (await load_state(bus)).registry
        agents = await configured_agents(bus, registry)
    text = config_toml(agents, registry.routes.values(), registry.settings)
    return say(f"# Revision {registry.revision}\n\n{text}", end="")
