"""Whether an acknowledged write survives a power cut.

NATS does not tell clients how often it syncs, so a server that syncs each write says so in its
name. The local server and the files in `deploy/` do.
"""

from typing import Literal

from msgspec import Struct
from nats.aio.client import Client

SYNCS_EACH_WRITE = "-sync-always"  # the end of such a server's name
SYNCING_SINCE = (2, 10)


class Durability(Struct, frozen=True):
    sync: Literal["always", "periodic", "unknown"]
    summary: str


def durability_of(connection: Client) -> Durability:
    version = connection.connected_server_version
    server = f"nats-server {version.major}.{version.minor}.{version.patch}"
    if (version.major, version.minor) < SYNCING_SINCE:
        return Durability(
            "periodic",
            f"{server} syncs to disk every 2 minutes, so a power cut can lose acknowledged "
            "writes; 2.10 or later can sync each one",
        )
    # nats-py has no public way to the server's name.
    if connection._server_info.get("server_name", "").endswith(SYNCS_EACH_WRITE):
        return Durability("always", f"each write is synced to disk ({server})")
    return Durability(
        "unknown",
        f"unknown: {server} does not say how often it syncs to disk; "
        "without `sync_interval: always` a power cut can lose 2 minutes of writes",
    )
