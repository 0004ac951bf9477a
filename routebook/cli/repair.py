"""`routebook repair`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from routebook.broker.connection import NatsSettings, open_bus
from routebook.cli.options import NATS, Json, Nats
from routebook.cli.printing import one_line, print_json, say
from routebook.replay import repairing
from routebook.schemas.errors import InvalidInput
from routebook.schemas.subjects import SERVICE_USER, Names
from routebook.services.access.accounts import local_accounts
from routebook.services.local_server import local_server


async def repair(
    *,
    yes: bool = False,
    data: Path = Path("routebook-data"),
    keys: Path | None = None,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Say what is damaged and what can be done about it. With --yes, do it.

    routebook repair
    routebook repair --yes
    routebook repair --nats nats://broker:4222 --keys /etc/routebook/keys

    Stop the coordinators first, and give it the same --data, --keys and --nats as `up`.
    It never lets a finished or possibly started task run again, and is safe to interrupt and
    repeat. The exit status is 1 while damage remains.

    Parameters
    ----------
    yes
        Carry out the repair. Without this, nothing is changed.
    data
        The data folder of `up`. Without --nats, a server is started on it for the repair.
    keys
        The coordinators' key folder. Default: keys in the data folder.
    """
    with ExitStack() as stack:
        settings = nats.settings if nats.url else _serve_data_folder(data, nats, stack)
        async with open_bus(settings) as bus:
            report = await repairing.repair(bus, keys or data / "keys", yes=yes)
    where = (
        f"the namespace {nats.namespace} {f'at {settings.address}' if nats.url else f'in {data}'}"
    )
    if json:
        print_json(report)
    elif not report.findings:
        say(one_line(f"Nothing is damaged in {where}."))
    else:
        _print_list(f"Found in {where}:", report.findings)
        _print_list("\nDone:" if report.repaired else "\nA repair would:", report.actions)
        say(
            "\nThe repair is complete. Start `routebook up` again."
            if report.repaired
            else "\nNothing was changed. Restore a whole backup, or run this again with --yes."
        )
    return 1 if report.findings and not report.repaired else 0


def _serve_data_folder(data: Path, nats: Nats, stack: ExitStack) -> NatsSettings:
    if not data.is_dir():
        raise InvalidInput(
            f"there is no data folder {data}; name it with --data, or a server with --nats"
        )
    accounts = partial(local_accounts, Names(nats.namespace), access=None)
    server = stack.enter_context(local_server(data, accounts=accounts))
    return NatsSettings(server.url, nats.namespace, user=SERVICE_USER, password=server.password)


def _print_list(heading: str, sentences: list[str]) -> None:
    say(heading)
    for sentence in sentences:
        say(f"  - {one_line(sentence)}")
