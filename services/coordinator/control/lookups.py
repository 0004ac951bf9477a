"""Checks the task or agent that a control request names. A new task may not have been read yet."""

from collections.abc import Callable

from routebook.routing.state import State
from routebook.schemas import limits
from routebook.schemas.errors import NotFound, Refused, did_you_mean
from routebook.services.coordinator.leader import Leader
from routebook.store.pace import wait_until

CATCH_UP_S = 5.0


def known_agent(state: State, name: str) -> str:
    """Return the name, or raise `NotFound` if no agent has it."""
    if name not in (agents := state.registry.agents):
        shown = name[: limits.NAME_CHARS]
        fix = did_you_mean(shown, agents) or "`routebook agents` lists them"
        raise NotFound(f"there is no agent {shown!r}; {fix}")
    return name


async def await_known(leader: Leader, task_id: str) -> None:
    """Wait until the task has been read, or raise `NotFound` if no stored task has the id."""
    await await_tasks_read(leader, lambda: task_id in leader.used_ids)
    if task_id not in leader.used_ids:
        raise NotFound(f"no task has the id {task_id[: limits.ID_CHARS]!r}")


async def await_tasks_read(leader: Leader, enough: Callable[[], bool] = lambda: False) -> None:
    """Wait until every task stored so far has been read, or until `enough` is true."""
    if enough():
        return
    state, end = leader.state, await leader.bus.last_sequence(leader.bus.names.task_stream)
    if not await wait_until(lambda: state.tasks_read >= end or enough(), CATCH_UP_S):
        raise Refused(f"{end - state.tasks_read:,} tasks have not been read yet; try again")
