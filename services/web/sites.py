"""What `up --http` serves."""

from routebook.broker.bus import Bus
from routebook.services.web.api import HttpApi
from routebook.services.web.callers import Callers
from routebook.services.web.console.site import Console
from routebook.services.web.gateway.site import Gateway
from routebook.services.web.health import Health
from routebook.services.web.host import Site
from routebook.services.web.metrics import Metrics
from routebook.services.web.state_projection import StateProjection


def all_sites(bus: Bus) -> list[Site]:
    projection = StateProjection(bus)
    callers = Callers(bus, projection)
    return [
        projection,
        Health(bus),
        Metrics(bus, projection),
        callers,
        Gateway(bus, callers),
        HttpApi(callers),
        Console(bus, projection),
    ]
