"""Loads the sentence models in the background: from the disk if they are there, else the hub."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from routebook.client.fitting import Notify, download_reporter
from routebook.matching.models import NO_MODELS, Models, ModelUnavailable, load_models
from routebook.schemas.rules import Matching

T = TypeVar("T")

_NOT_ENGLISH = "¿Dónde está nuestro paquete?"


class ModelLoader:
    def __init__(self, notify: Notify) -> None:
        self.models = NO_MODELS
        self.settings = Matching(model="none")  # for which the main model is loaded
        self.is_downloading = False
        self.has_failed = False  # at the last try
        self._notify = notify

    async def load_next(self, settings: Matching) -> bool:
        """Load the main model or, if that is there, the multilingual one. Return whether it did."""
        is_main = settings != self.settings
        load = partial(load_models, settings) if is_main else self.models.with_multilingual
        try:
            models = await self._from_disk_or_hub(load)
        except ModelUnavailable as error:
            if not self.has_failed:
                meanwhile = "routing on words alone" if is_main else "other languages are unsure"
                self._notify(f"{error}; {meanwhile} until a later try succeeds")
            self.has_failed = True
            if is_main:
                self.models, self.settings = NO_MODELS, Matching(model="none")
            return False
        # This loads the language detector, for which a task would else wait a second.
        await in_own_thread(partial(models.needs_multilingual, [_NOT_ENGLISH]))
        self.models, self.settings, self.has_failed = models, settings, False
        return True

    async def _from_disk_or_hub(self, load: Callable[..., Models]) -> Models:
        try:
            return await in_own_thread(partial(load, download=False))
        except ModelUnavailable:
            self.is_downloading = True
            return await in_own_thread(partial(load, progress=download_reporter(self._notify)))
        finally:
            self.is_downloading = False


async def in_own_thread(work: Callable[[], T]) -> T:
    """Run `work` in a daemon thread, which neither holds up matching nor delays the exit."""
    outcome = Future[T]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="matcher", daemon=True).start()
    return await asyncio.wrap_future(outcome)
