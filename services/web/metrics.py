"""Serves `/metrics` from the log and the `status` verb, so that any process can do so."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from routebook.broker.bus import Bus
from routebook.broker.requests import call
from routebook.schemas.clock import now_ms
from routebook.schemas.control import SystemStatus
from routebook.schemas.errors import RoutebookError
from routebook.services.web.metrics_projection import MetricsProjection
from routebook.services.web.state_projection import StateProjection

_TIMEOUT_S = 3.0
_MEDIA_TYPE = "text/plain; version=0.0.4"


@dataclass
class _Scrape(Collector):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


class Metrics:
    def __init__(self, bus: Bus, projection: StateProjection) -> None:
        self._bus, self._projection, self._counts = bus, projection, MetricsProjection()
        projection.listeners.append(self._counts.count)
        self.routes = [Route("/metrics", self._answer)]

    async def _answer(self, _: Request) -> Response:
        backlog, status = await asyncio.gather(self._backlog(), self._status())
        metrics = [
            _gauge("log_readable", "1 if this process has read the log to its end.", bool(backlog)),
            _gauge("leader_up", "1 if a coordinator leads and answers.", bool(status)),
            *backlog,
            *(_from_status(status) if status else ()),
            *self._counts.metrics(self._projection.state),
        ]
        # Format in a thread: thousands of agents would hold up a coordinator in this process.
        text = await asyncio.to_thread(generate_latest, _Scrape(metrics))
        return Response(text, media_type=_MEDIA_TYPE)

    async def _status(self) -> SystemStatus | None:
        subject = self._bus.names.control("status")
        with suppress(RoutebookError):
            return await call(self._bus, subject, {}, SystemStatus, _TIMEOUT_S)
        return None

    async def _backlog(self) -> list[Metric]:
        """Read the backlog from the streams, since it matters most when no leader answers."""
        bus, stream = self._bus, self._bus.names.task_stream
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                state = await self._projection.current()
                read, open_tasks = state.tasks_read, len(state.tasks)
                oldest = next((task.received_at for task in state.tasks.values()), None)
                unread = max(0, await bus.last_sequence(stream) - read)
                if oldest is None and (first := await bus.get(stream, read + 1, ">")):
                    oldest = first.time_ms
        except (RoutebookError, TimeoutError):
            return []
        age_s = max(0, now_ms() - oldest) / 1000 if oldest else 0
        return [
            _gauge("unread_tasks", "Tasks stored and not yet read by a coordinator.", unread),
            _gauge("open_tasks", "Tasks read and not yet ended.", open_tasks),
            _gauge("oldest_task_seconds", "Age of the oldest task without a Result.", age_s),
            _gauge("revision", "The configuration's revision.", state.registry.revision),
        ]


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"routebook_{name}", meaning, value)


def _from_status(status: SystemStatus) -> Iterator[Metric]:
    yield _gauge("dispatchers", "Dispatchers that hold a lease.", status.dispatchers)
    yield _gauge("held_tasks", "Tasks that wait for a reviewer.", status.held_tasks)
    yield _gauge("oldest_held_seconds", "The longest such wait.", status.oldest_held_ms / 1000)
    yield _gauge("stored_bytes", "The size of the namespace's streams.", status.stored_bytes)
    yield _gauge("accepting", "0 while there is no free space for new tasks.", status.accepting)
    families = [
        GaugeMetricFamily(f"routebook_agent_{name}", meaning, labels=["agent"])
        for name, meaning in (
            ("up", "0 if the agent is down, or has shown no card."),
            ("paused", "1 while the agent is paused."),
            ("queued_tasks", "Tasks that wait for the agent."),
            ("oldest_queued_seconds", "Age of the oldest task that waits for the agent."),
            ("in_flight_tasks", "Attempts that the agent is working on."),
            ("concurrency", "The most attempts that the agent may have in flight."),
        )
    ]
    for agent in status.agents:
        health = agent.state in ("up", "paused"), agent.state == "paused"
        load = agent.queued, agent.oldest_queued_ms / 1000, agent.in_flight, agent.concurrency
        for family, value in zip(families, (*health, *load), strict=True):
            family.add_metric([agent.name], value)
    yield from families
