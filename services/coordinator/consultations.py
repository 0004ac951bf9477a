"""Puts tasks to strategies and LLMs. Each route has a line of its own, and waits only in that."""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from routebook.client.llm.tiebreaker import LlmTiebreaker
from routebook.routing.decide import NeedsAdvice, NeedsVerdict
from routebook.routing.inputs import Observation
from routebook.schemas.choices import Advice, Note, Verdict
from routebook.schemas.limits import AWAITING_ADVICE
from routebook.schemas.messages import Task
from routebook.schemas.rules import Route
from routebook.services.coordinator.log_writer import LogWriter
from routebook.services.coordinator.strategies import QUESTIONS_IN_FLIGHT, Strategies
from routebook.store.keys import Keys
from routebook.store.results import store_note

logger = logging.getLogger("routebook")

_Question = NeedsVerdict | NeedsAdvice
_Line = tuple[str, type]  # a route, and whom it asks


class Consultations:
    """A task's content is loaded only near the front, so that a long line takes little memory."""

    def __init__(
        self,
        log: LogWriter,
        keys: Keys,
        load: Callable[[str], Awaitable[Task | None]],
        tiebreaker: LlmTiebreaker,
        group: asyncio.TaskGroup,
    ) -> None:
        self._log, self._keys, self._load = log, keys, load
        self._tiebreaker, self._strategies, self._group = tiebreaker, Strategies(log.bus), group
        self._waiting = defaultdict[_Line, deque[tuple[str, _Question, float]]](deque)
        self._workers = Counter[_Line]()

    def want(self, task_id: str, route: str, question: _Question) -> None:
        line = route, type(question)
        if len(self._waiting[line]) >= AWAITING_ADVICE:
            self._group.create_task(self._answer(task_id, _failed(question, "busy")))
            return
        self._waiting[line].append((task_id, question, time.monotonic()))
        if self._workers[line] < QUESTIONS_IN_FLIGHT:
            self._workers[line] += 1
            self._group.create_task(self._work(line))

    async def _work(self, line: _Line) -> None:
        waiting = self._waiting[line]
        while waiting:
            await self._ask(line[0], *waiting.popleft())
            await asyncio.sleep(0)  # a failure may not have waited for anything
        self._workers[line] -= 1

    async def _ask(self, name: str, task_id: str, question: _Question, since: float) -> None:
        if (task := await self._load(task_id)) is None:
            return
        registry, waited_s = self._log.state.registry, time.monotonic() - since
        route = registry.routes.get(name) or Route(name)
        answer: Verdict | Advice
        try:
            if isinstance(question, NeedsVerdict):
                answer, words = await self._tiebreaker.ask(
                    question, task, route, registry, waited_s
                )
            else:
                answer, words = await self._strategies.consult(
                    question, task_id, task, route, registry, waited_s
                )
        except Exception as error:  # such as for a tied agent that has since been removed
            logger.warning("asking about task %r failed with %s", task_id, type(error).__name__)
            answer, words = _failed(question, "error"), ""
        await self._answer(task_id, answer, words)

    async def _answer(self, task_id: str, answer: Verdict | Advice, words: str = "") -> None:
        state = self._log.state
        # Stored before the log names them, so that a later leader can still publish the Decision.
        if words and task_id in state.tasks:
            data = words.encode(errors="replace")
            sequence = await store_note(self._log.bus, task_id, "words", data)
            answer = replace(answer, note=Note(sequence, self._keys.digest(task_id, data)))
        self._log.submit(Observation(task_id, answer, state.registry.revision))


def _failed(question: _Question, code: str) -> Verdict | Advice:
    if isinstance(question, NeedsVerdict):
        return Verdict(question.among, failure=code)
    return Advice(failure=code)
