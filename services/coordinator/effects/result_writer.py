"""Writes the Results that no agent gave."""

import asyncio

from routebook.broker.bulk import GroupCommit
from routebook.broker.bus import retry_forever
from routebook.routing.children import JOINED
from routebook.routing.registry import Registry
from routebook.routing.state import OpenTask
from routebook.schemas.limits import NAME_CHARS, OPEN_TURNS
from routebook.schemas.messages import Problem, Result, Task
from routebook.schemas.rules import Route
from routebook.schemas.subjects import own_id
from routebook.schemas.tasks import InvalidTask, parse_task
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.effects.joining import join
from routebook.services.coordinator.leader import Leader
from routebook.services.coordinator.log_writer import Effect
from routebook.store.results import find_refusal, stamp, store_result

_WRITERS = 128
_BACKLOG = 4096

_MESSAGES = {
    "no_candidates": "no agent fits this task; its Decision says why",
    "unsure": "the router is not sure which agent fits this task; its Decision has the best guess",
    "strategy_failed": "the route's strategy gave no usable answer; the Decision has the cause",
    "denied": "a reviewer denied the task",
    "not_reviewed": "no reviewer decided within the route's max_wait",
    "review_queue_full": "too many tasks of its route are held for a reviewer",
    "canceled": "the task was cancelled",
    "deadline": "the deadline passed",
    "declined": "{agent} declined the task, and no other agent takes it",
    "agent_down": "{agent} stayed down for longer than the route's max_wait",
    "no_card": "no agent showed its card within the route's max_wait; run routebook agents --check",
    "queue_full": "the queue of {agent} is full",
    "conversation_full": f"{OPEN_TURNS:,} earlier turns of its conversation are still open",
    "agent_removed": "{agent} may have started the task, and was then removed",
    "not_permitted": "{agent} may have started the task, and is no longer permitted to run it",
    "matcher_failed": "the matcher failed on this task; the coordinator's log names the error",
    "log_lost": "the log lost its record of this task, which may have run; check at the agent",
    "not_copied": "its parent's content is gone, or is too large to copy into a child",
    "content_lost": "the task's message is no longer in its stream",
}


class ResultWriter:
    def __init__(self, leader: Leader, contents: Contents) -> None:
        self._bus, self._state, self._contents = leader.bus, leader.state, contents
        self._group = GroupCommit(leader.bus)
        self._pending: asyncio.Queue[str] = asyncio.Queue()
        for task_id, task in self._state.tasks.items():
            if task.closed:
                self._pending.put_nowait(task_id)

    def write(self, task_id: str) -> Effect:
        return lambda _: self._pending.put_nowait(task_id)

    async def wait_for_capacity(self) -> None:
        while self._pending.qsize() > _BACKLOG:
            await asyncio.sleep(0.01)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(_WRITERS):
                group.create_task(self._write_pending())

    async def _write_pending(self) -> None:
        while True:
            task_id = await self._pending.get()
            if task := self._state.tasks.get(task_id):
                await store_result(self._bus, await self._result(task_id, task), self._group)

    async def _result(self, task_id: str, task: OpenTask) -> Result:
        assert task.closed
        status, code = task.closed
        route, content, problem = await self._read(task)
        result = None
        if code == JOINED and task.split:
            children, results_read = task.split.children, self._state.results_read
            result = await join(self._bus, task_id, status, children, results_read)
        elif code == "declined":
            result = await retry_forever(lambda: find_refusal(self._bus, task_id))
        if result is None:
            agent = task.agent or (task.declined[-1] if code == "declined" else None)
            if code == "no_candidates" and content:
                problem = Problem(code, _why_unroutable(self._state.registry, route, content))
            elif status != "invalid":
                problem = Problem(code, _MESSAGES[code].format(agent=agent))
            elif problem is None:  # a well-formed task can only have an unknown route
                message = self._state.registry.explain_unknown_route(route)
                problem = Problem("unknown_route", message)
            result = Result(task_id=task_id, status=status, agent=agent, error=problem)
        result.attempts, result.body_ref, result.parent = task.attempt, None, own_id(task.parent)
        return stamp(result, content, route, task.sequence, task.received_at)

    async def _read(self, task: OpenTask) -> tuple[str, Task | None, Problem | None]:
        """Return the task's route, and its content or why that cannot be read."""
        message = await self._contents.message(task.sequence)
        if message is None:
            return task.request.route, None, Problem("content_lost", _MESSAGES["content_lost"])
        route = self._bus.names.route_of(message.subject)
        if task.parent and not message.data:
            return route, None, Problem("not_copied", _MESSAGES["not_copied"])
        try:
            return route, parse_task(message.data), None
        except InvalidTask as error:
            return route, None, Problem("invalid_task", str(error))


def _why_unroutable(registry: Registry, route_name: str, task: Task) -> str:
    """Say what the sender can fix. The Decision cannot, as no unknown name enters the log."""
    route = registry.routes.get(route_name, Route(route_name))
    if task.agent and task.agent not in registry.agents and task.agent not in registry.by_uri:
        return f'there is no agent "{task.agent[:NAME_CHARS]}"; routebook agents lists them'
    for domain in (route.trust_domain, task.trust_domain):
        if domain and domain not in registry.by_domain:
            return f'no agent is in the trust domain "{domain[:NAME_CHARS]}"'
    if registry.has_unread_card and not task.agent:
        unread = (name for name in registry.sorted_names if registry.agents[name].card is None)
        return (
            f"no agent fits this task, but {next(unread)} has not shown its card yet; "
            "run routebook agents --check"
        )
    for skill in (*route.required_skills, *(task.required_skills or ())):
        if skill.casefold() not in registry.by_label:
            return f'no agent has the required skill "{skill[:NAME_CHARS]}"'
    return _MESSAGES["no_candidates"]
