"""What `up --http` serves."""

from pathlib import Path

from routebook.broker.bus import Bus
from routebook.broker.connection import NatsSettings
from routebook.services.web.api import HttpApi
from routebook.services.web.callers import Callers
from routebook.services.web.console.site import Console
from routebook.services.web.gateway.site import Gateway
from routebook.services.web.guard import restrict
from routebook.services.web.health import Health
from routebook.services.web.host import Site
from routebook.services.web.metrics import Metrics
from routebook.services.web.state_projection import StateProjection


def all_sites(bus: Bus, nats: NatsSettings, index_folder: Path | None = None) -> list[Site]:
    projection = StateProjection(bus, index_folder)
    callers = Callers(bus, projection, nats)
    metrics, console = Metrics(bus, projection), Console(bus, projection, callers, index_folder)
    gateway, api = Gateway(bus, callers), HttpApi(callers)
    restrict(metrics.routes, lambda rights: rights.reads != "own results")
    restrict(gateway.routes, lambda rights: rights.sends_tasks)
    return [projection, Health(bus), metrics, callers, gateway, api, console]
