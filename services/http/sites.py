"""What `up --http` serves."""

from routebook.log.bus import Bus
from routebook.services.console.site import Console
from routebook.services.front_door.site import FrontDoor
from routebook.services.http.health import Health
from routebook.services.http.host import Site
from routebook.services.http.metrics import Metrics
from routebook.services.http.mirror import Mirror


def all_sites(bus: Bus) -> list[Site]:
    mirror = Mirror(bus)
    return [
        mirror,
        Health(bus),
        Metrics(bus, mirror),
        FrontDoor(bus, mirror),
        Console(bus, mirror),
    ]
