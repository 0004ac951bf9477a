"""The services of one process, on one connection: started together, stopped in order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from routebook.agents.own_secrets import protecting
from routebook.broker.app import App, open_app
from routebook.broker.connection import NatsSettings
from routebook.broker.owner import password_folder
from routebook.schemas.control import Apply
from routebook.schemas.subjects import Names
from routebook.services.access.proxy import JetStreamProxy
from routebook.services.coordinator.service import Coordinator
from routebook.services.dispatcher import Dispatcher
from routebook.services.tracing import exporting

if TYPE_CHECKING:
    from routebook.services.web.host import Host

logger = logging.getLogger("routebook")


@dataclass
class System:
    app: App
    coordinator: Coordinator | None = None
    dispatcher: Dispatcher | None = None
    http: "Host | None" = None
    jobs: list[asyncio.Task[None]] = field(default_factory=list)
    stop_timeout_s: float | None = 20  # the wait for running calls at a stop; None: no limit

    async def until(self, condition: Awaitable[object], *watched: asyncio.Task[Any]) -> None:
        """Wait for `condition`, or raise the error of a service or a `watched` task."""
        waiting = asyncio.ensure_future(condition)
        try:
            tasks = [waiting, *watched, *self.jobs]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
        for job in done:
            job.result()

    async def ready(self) -> None:
        """Wait until the coordinator leads or stands by, and the dispatcher has its lease."""
        for service in (self.coordinator, self.dispatcher):
            if service:
                await self.until(service.ready.wait())

    async def _stop(self) -> None:
        try:
            # The dispatcher goes first: it hands its attempts back to the coordinator.
            if self.dispatcher:
                await self.dispatcher.drain(self.stop_timeout_s)
            for service in (self.http, self.coordinator):
                if service:
                    service.stop()
            await asyncio.gather(*self.jobs)
        finally:
            for job in self.jobs:
                job.cancel()
            await asyncio.gather(*self.jobs, return_exceptions=True)


@asynccontextmanager
async def open_system(
    settings: NatsSettings,
    keys: Path,
    first: Apply | None = None,
    *,
    only: str | None = None,
    http: "Host | None" = None,
    notify: Callable[[str], None] = logger.warning,
    disk: Path | None = None,
    index_folder: Path | None = None,
) -> AsyncIterator[System]:
    """Start the services without waiting for them. See `Coordinator` for the other arguments."""
    async with AsyncExitStack() as stack:
        stack.enter_context(exporting(Names(settings.namespace)))
        folders = [keys, password_folder(), *([disk] if disk else [])]
        stack.enter_context(protecting(folders, [settings.password or ""]))
        system = System(await stack.enter_async_context(open_app(settings)), http=http)
        await stack.enter_async_context(JetStreamProxy(system.app.bus).serving())
        stack.push_async_callback(system._stop)
        if http:
            from routebook.services.web.app import serve_web  # a2a-sdk is slow to import

            serving = serve_web(http, system.app.bus, settings, index_folder)
            system.jobs.append(asyncio.create_task(serving))
        if only in (None, "coordinator"):
            system.coordinator = Coordinator(
                system.app, keys, first, notify, disk=disk, index_folder=index_folder
            )
            system.jobs.append(asyncio.create_task(system.coordinator.run()))
        if only in (None, "dispatcher"):
            system.dispatcher = Dispatcher(system.app.bus)
            system.jobs.append(asyncio.create_task(system.dispatcher.run()))
        yield system
