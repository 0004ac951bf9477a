"""Asks strategies and LLMs about tasks. Each route has its own queue, so none delays another."""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from routebook.broker.bus import retry_forever
from routebook.broker.streams import read_task
from routebook.client.llm.tiebreaker import LlmCall, LlmTiebreaker
from routebook.routing.conversations import recent_turns
from routebook.routing.inputs import Observation
from routebook.routing.needs import NeedsAdvice, NeedsVerdict
from routebook.schemas.choices import Advice, Note, Verdict
from routebook.schemas.errors import Unreachable
from routebook.schemas.headers import carried
from routebook.schemas.limits import AWAITING_ADVICE
from routebook.schemas.messages import Task
from routebook.schemas.rules import Route
from routebook.services.coordinator.inputs.strategies import QUESTIONS_IN_FLIGHT, Strategies
from routebook.services.coordinator.leader import Leader
from routebook.services.tracing import is_exporting, record_llm_call
from routebook.store.keys import Keys
from routebook.store.past_turns import read_turns
from routebook.store.results import store_note

_RETRY_S = 0.25
_LONGEST_RETRY_S = 30
_AFTER_FAILURE = {"wait": "wait", "review": "are held for review", "builtin": "go on without it"}

logger = logging.getLogger("routebook")

_QueueName = tuple[str, type]  # (route, kind of question)


class _QueuedQuestion(NamedTuple):
    task_id: str
    route: str
    needs: NeedsVerdict | NeedsAdvice
    first_queued_at: float
    queued_at: float


class Consultations:
    """The queues of questions. A task's content is loaded only when it is asked about."""

    def __init__(
        self,
        leader: Leader,
        keys: Keys,
        load: Callable[[str], Awaitable[Task | None]],
        tiebreaker: LlmTiebreaker,
        group: asyncio.TaskGroup,
    ) -> None:
        self._leader, self._state, self._keys, self._load = leader, leader.state, keys, load
        self._tiebreaker, self._strategies, self._group = tiebreaker, Strategies(leader.bus), group
        self._queues = defaultdict[_QueueName, deque[_QueuedQuestion]](deque)
        self._workers = Counter[_QueueName]()
        self._failing: dict[str, str] = {}  # by route: why its strategy last failed

    def ask(self, task_id: str, route: str, needs: NeedsVerdict | NeedsAdvice) -> None:
        if len(self._queues[route, type(needs)]) >= AWAITING_ADVICE:
            self._group.create_task(self._submit(task_id, _failed(needs, "busy")))
        else:
            self._enqueue(_QueuedQuestion(task_id, route, needs, time.monotonic(), 0))

    def _enqueue(self, question: _QueuedQuestion) -> None:
        name = question.route, type(question.needs)
        self._queues[name].append(question._replace(queued_at=time.monotonic()))
        if self._workers[name] < QUESTIONS_IN_FLIGHT:
            self._workers[name] += 1
            self._group.create_task(self._work(name))

    async def _work(self, name: _QueueName) -> None:
        queue = self._queues[name]
        while queue:
            await self._handle(queue.popleft())
            await asyncio.sleep(0)  # a failure may not have waited for anything
        self._workers[name] -= 1

    async def _handle(self, question: _QueuedQuestion) -> None:
        await self._leader.committed()  # no task leaves the process before it is in the log
        if (task := await self._load(question.task_id)) is None:
            return
        route = self._state.registry.routes.get(question.route) or Route(question.route)
        try:
            answer, words, requests = await self._ask(question, task, route)
        except Exception as error:  # such as for a tied agent that has since been removed
            kind = type(error).__name__
            logger.warning("asking about task %r failed with %s", question.task_id, kind)
            answer, words, requests = _failed(question.needs, "error"), "", ()
        if isinstance(answer, Advice):
            self._report(route, answer.failure)
            if answer.failure and await self._ask_again_later(question, route, answer.failure):
                return
        if requests and isinstance(answer, Verdict):
            note = await self._store(question.task_id, "requests", msgspec.json.encode(requests))
            answer = replace(answer, rewritten=note)
        await self._submit(question.task_id, answer, words)

    async def _ask(
        self, question: _QueuedQuestion, task: Task, route: Route
    ) -> tuple[Verdict | Advice, str, Sequence[str]]:
        state, task_id, needs = self._state, question.task_id, question.needs
        waited_s = time.monotonic() - question.queued_at
        if isinstance(needs, NeedsVerdict):
            open_task = state.tasks.get(task_id)
            past = recent_turns(state, open_task.request) if open_task else []
            turns = await retry_forever(lambda: read_turns(self._leader.bus, past))
            on_call = await self._llm_tracer(task_id) if is_exporting() else None
            return await self._tiebreaker.ask(
                needs, task, route, state.registry, waited_s, turns, on_call
            )
        needs = replace(needs, strategy=route.strategy or needs.strategy)
        advice_and_words = await self._strategies.consult(
            needs, task_id, task, route, state.registry, waited_s
        )
        return *advice_and_words, ()

    async def _llm_tracer(self, task_id: str) -> Callable[[LlmCall], None]:
        """Return a function that records an LLM call in the trace that the task came with."""
        task, message = self._state.tasks.get(task_id), None
        with suppress(Unreachable):  # the span then starts a trace of its own
            message = await read_task(self._leader.bus, task.sequence) if task else None
        return partial(record_llm_call, task_id, carried(message.headers if message else None))

    async def _ask_again_later(self, question: _QueuedQuestion, route: Route, failure: str) -> bool:
        """Keep a task waiting for a strategy that failed. Return False if it may not wait."""
        waited_s = time.monotonic() - question.first_queued_at
        left_s = route.max_wait_ms / 1000 - waited_s
        if route.on_strategy_failure != "wait" or not route.strategy or left_s <= 0:
            return False
        if failure in ("absent", "unreachable"):
            # Every task would fail alike, so the queue pauses: a long one then costs little.
            await asyncio.sleep(min(_RETRY_S, left_s))
            self._enqueue(question)
        else:
            pause_s = min(max(_RETRY_S, waited_s / 4), _LONGEST_RETRY_S, left_s)
            self._group.create_task(self._enqueue_after(pause_s, question))
        return True

    async def _enqueue_after(self, pause_s: float, question: _QueuedQuestion) -> None:
        await asyncio.sleep(pause_s)
        self._enqueue(question)

    def _report(self, route: Route, failure: str | None) -> None:
        """Log a strategy's failure once, until it answers again or fails in another way."""
        if failure is None:
            self._failing.pop(route.name, None)
        elif self._failing.get(route.name) != failure:
            self._failing[route.name] = failure
            effect = _AFTER_FAILURE[route.on_strategy_failure]
            logger.warning(
                "the strategy %s failed (%s); tasks of the route %s %s",
                *(route.strategy, failure, route.name, effect),
            )

    async def _submit(self, task_id: str, answer: Verdict | Advice, words: str = "") -> None:
        if words:
            note = await self._store(task_id, "words", words.encode(errors="replace"))
            answer = replace(answer, note=note)
        self._leader.submit(Observation(task_id, answer, self._state.registry.revision))

    async def _store(self, task_id: str, kind: str, data: bytes) -> Note | None:
        """Store a note before the log names it, so that a later leader finds it."""
        if task_id not in self._state.tasks:
            return None
        sequence = await store_note(self._leader.bus, task_id, kind, data)
        return Note(sequence, self._keys.digest(task_id, data))


def _failed(needs: NeedsVerdict | NeedsAdvice, code: str) -> Verdict | Advice:
    if isinstance(needs, NeedsVerdict):
        return Verdict(needs.among, failure=code)
    return Advice(failure=code)
