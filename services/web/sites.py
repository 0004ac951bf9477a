"""What `up --http` serves."""

from routebook.broker.bus import Bus
from routebook.services.web.console.site import Console
from routebook.services.web.gateway.site import FrontDoor
from routebook.services.web.health import Health
from routebook.services.web.host import Site
from routebook.services.web.metrics import Metrics
from routebook.services.web.state_projection import StateProjection


def all_sites(bus: Bus) -> list[Site]:
    mirror = StateProjection(bus)
    return [
        mirror,
        Health(bus),
        Metrics(bus, mirror),
        FrontDoor(bus, mirror),
        Console(bus, mirror),
    ]
