"""What `up --http` serves."""

from routebook.log.bus import Bus
from routebook.services.http.health import Health
from routebook.services.http.host import Site


def all_sites(bus: Bus) -> list[Site]:
    return [
        Health(bus),
    ]
