"""Imports examples, teaches by feedback and forgets, while faults strike."""

import asyncio
from collections import Counter
from contextlib import suppress

import routebook
from bench.faults.agents import ROLES, TOPICS
from bench.faults.site import PATIENCE_S

_KEPT_IMPORTS = 2
_ROWS_FOR_EACH_AGENT = 3
_FORGET_FEEDBACK_EVERY = 5  # lessons


async def _acknowledged(request):
    """Repeat the request until a leader has answered it."""
    async with asyncio.timeout(PATIENCE_S):
        while True:
            with suppress(routebook.Unreachable):
                return await request()
            await asyncio.sleep(0.5)


class Teacher:
    def __init__(self, load):
        self._load, self._book = load, load.book
        self._lessons = 0
        self.expected = {"feedback": 0}  # source: how many examples it has
        self.done = Counter()

    async def teach(self):
        """Import a set of examples, give feedback on one task, and forget something older."""
        self._lessons += 1
        await self._import(f"import-{self._lessons}")
        await self._give_feedback()
        if self._lessons > _KEPT_IMPORTS:
            await self._forget(f"import-{self._lessons - _KEPT_IMPORTS}")
        if self._lessons % _FORGET_FEEDBACK_EVERY == 0:
            await self._forget("feedback")

    async def sources(self):
        return (await _acknowledged(self._book.examples)).sources

    async def _import(self, source):
        rows = [
            (f"{TOPICS[role.topic]} {self._lessons}x{number}x{row}", name)
            for number, (name, role) in enumerate(ROLES.items())
            for row in range(_ROWS_FOR_EACH_AGENT)
        ]
        await _acknowledged(lambda: self._book.learn(rows, source=source, wait=False))
        self.expected[source] = len(rows)
        self.done["imports"] += 1

    async def _give_feedback(self):
        # A text has its task's id, and the matcher must not learn a word that all the others have.
        task_id = await self._load.send("refunds", "internal", prefix="lesson")
        await self._book.result(task_id, timeout=PATIENCE_S)
        await _acknowledged(lambda: self._book.feedback(task_id, "billing", teach=True))
        self.expected["feedback"] += 1
        self.done["feedback"] += 1

    async def _forget(self, source):
        with suppress(routebook.NotFound):  # a try that got no answer has taken effect
            await _acknowledged(lambda: self._book.forget(source))
        self.expected[source] = 0
        self.done["forgettings"] += 1
