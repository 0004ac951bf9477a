"""The control verbs of review: list the held tasks, approve one, deny one."""

import asyncio
from itertools import islice

import msgspec

from routebook.broker.app import current_request
from routebook.broker.requests import request_id_of
from routebook.routing.inputs import ReviewGiven
from routebook.routing.preview import check_route
from routebook.routing.review import may_choose, outcome_of, why_barred
from routebook.routing.state import Hold, OpenTask
from routebook.routing.waiting import waiting_for
from routebook.schemas import control, limits
from routebook.schemas.choices import Review
from routebook.schemas.clock import to_datetime
from routebook.schemas.errors import InvalidInput, NotFound, Refused, did_you_mean
from routebook.schemas.free_json import encode_exactly
from routebook.schemas.messages import Task
from routebook.schemas.rules import ONE
from routebook.schemas.tasks import text_of
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.control.lookups import await_known
from routebook.services.coordinator.inputs.matchers import Matchers
from routebook.services.coordinator.leader import Leader

_LISTED_CHARS = 500
_READS_AT_ONCE = 16
_REFIT_WAIT_S = 0.5  # short, because a reviewer works through a queue


class Reviews:
    def __init__(self, leader: Leader, matchers: Matchers) -> None:
        self._leader, self._state, self._matchers = leader, leader.state, matchers
        self._lifecycle = leader.machine.lifecycle
        self._contents, self._reads = Contents(leader.bus), asyncio.Semaphore(_READS_AT_ONCE)

    async def listing(self, request: control.ListHeld) -> control.HeldPage:
        held, route, following = self._lifecycle.held, request.route, None
        if request.task_id is not None:
            await await_known(self._leader, request.task_id)
            task_ids = [request.task_id]
        else:
            if route is not None and not held.count(route):
                check_route(self._state.registry, route)
            entries = list(islice(held.after(request.after, route), request.limit + 1))
            task_ids = [entry.task_id for entry in entries[: request.limit]]
            following = entries[-2].number if len(entries) > request.limit else None
        total, is_whole = held.count(route), request.task_id is not None
        described = [self._describe(each, *self._held(each), is_whole) for each in task_ids]
        return control.HeldPage(list(await asyncio.gather(*described)), total, following)

    async def decide(self, request: control.Deny) -> control.Reviewed:
        """Carry out an Approve or a Deny. A repeat of either changes nothing."""
        task_id, message, state = request.task_id, current_request.get(), self._state
        await await_known(self._leader, task_id)
        request_id, task = request_id_of(message), state.tasks.get(task_id)
        if task and request_id in task.reviews:  # under an earlier leader
            return control.Reviewed(task_id, task.agent, "already_decided")
        if not (task and task.hold):
            return await self._repeated(request)
        if request.attempt not in (None, task.attempt):
            raise Refused(f"the task {task_id!r} is now held for another choice; look at it again")
        proposed, agent = task.hold.agent, self._agent_for(request, task, task.hold)
        _, caller = self._leader.bus.names.split_sender(message.subject)
        review = Review(agent, caller.name if caller else request.by, bool(caller), request_id)
        attempt, changes = task.attempt, state.examples.changes
        self._leader.submit(ReviewGiven(task_id, review))
        if task.attempt == attempt:  # its deadline had just passed
            raise self._not_held(task_id)
        if taught := state.examples.changes != changes and task_id in state.examples.by_people:
            await self._matchers.caught_up(state, _REFIT_WAIT_S)
        return control.Reviewed(task_id, agent, outcome_of(agent, proposed), taught)

    def _agent_for(self, request: control.Deny, task: OpenTask, hold: Hold) -> str | None:
        if not isinstance(request, control.Approve):
            return None
        agents = self._state.registry.agents
        name = hold.agent if request.agent is None else request.agent[: limits.NAME_CHARS + 1]
        name = name and self._state.registry.by_uri.get(name, name)
        if name is not None and may_choose(self._state, task, name):
            if task.reviews and request.agent is None and request.attempt is None:
                # It may repeat the earlier approval, whose reviewer saw another proposal.
                raise Refused(
                    f"the task {request.task_id!r} was approved before, and is now held for "
                    f"{name}; to approve that too, name the agent"
                )
            return name
        others = ", ".join(self._alternatives(task, hold))
        fix = f"name an agent, such as {others}, or deny it" if others else "deny it"
        if name is None:
            raise InvalidInput(f"no agent is proposed for the task {request.task_id!r}; {fix}")
        if name not in agents:
            raise NotFound(f"there is no agent {name!r}; {did_you_mean(name, agents) or fix}")
        why = why_barred(self._state, task, name)
        raise Refused(f"{name} may not take the task {request.task_id!r}: {why}")

    async def _repeated(self, request: control.Deny) -> control.Reviewed:
        """Answer for a task that is not held. That is no error if it was decided as asked."""
        await self._leader.committed()  # so that the index has its last decision
        row = self._leader.index.find(request.task_id)
        if row is None or row.method != "review":
            raise self._not_held(request.task_id)
        agent = row.agent or None
        if isinstance(request, control.Approve):
            is_same = agent is not None and request.agent in (None, agent)
        else:
            is_same = agent is None
        if not is_same:
            done = f"sent it to {agent}" if agent else "denied it"
            raise Refused(f"the task {request.task_id!r} is not held: a reviewer has {done}")
        return control.Reviewed(request.task_id, agent, "already_decided")

    def _held(self, task_id: str) -> tuple[OpenTask, Hold]:
        if (task := self._state.tasks.get(task_id)) and task.hold:
            return task, task.hold
        raise self._not_held(task_id)

    def _not_held(self, task_id: str) -> Refused:
        reason = waiting_for(self._state, self._lifecycle, task_id).reason
        return Refused(f"the task {task_id!r} is not held: {reason}")

    def _alternatives(self, task: OpenTask, hold: Hold) -> list[str]:
        return [name for name in hold.alternatives if may_choose(self._state, task, name)]

    async def _describe(
        self, task_id: str, task: OpenTask, hold: Hold, is_whole: bool
    ) -> control.HeldTask:
        attempt, confidence = task.attempt, task.confidence
        async with self._reads:
            content = await self._contents.task(task.sequence) or Task()
        request, text = task.request, text_of(content)
        ends_at = hold.at + self._lifecycle.max_wait_ms(request.route)
        has_more = any(
            one is not None for one in (content.parts, content.context, content.metadata)
        )
        return control.HeldTask(
            task_id=task_id,
            attempt=attempt,
            route=request.route,
            reason=hold.reason,
            proposed_agent=hold.agent,
            confidence=confidence / ONE,
            alternatives=self._alternatives(task, hold),
            held_at=to_datetime(hold.at),
            ends_at=to_datetime(min(ends_at, request.deadline or ends_at)),
            text=text if is_whole else text[:_LISTED_CHARS],
            is_partial=has_more or (len(text) > _LISTED_CHARS and not is_whole),
            task=msgspec.Raw(encode_exactly(content if is_whole else None)),
        )
