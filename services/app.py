"""Starts a reply from a subscription's callback."""

import asyncio
from collections.abc import Coroutine

from routebook.broker.app import App, open_app

__all__ = ["App", "answer_in", "open_app"]


def answer_in(group: asyncio.TaskGroup, job: Coroutine[None, None, None]) -> None:
    """For a handler, which may be called while its group is ending. The sender will ask again."""
    try:
        group.create_task(job)
    except RuntimeError:
        job.close()
