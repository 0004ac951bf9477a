"""The list of agents, and the page of one."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress

from msgspec import Struct
from starlette.requests import Request

from routebook.schemas.clock import DAY_MS, HOUR_MS, now_ms
from routebook.schemas.control import AgentStatus, Command, SystemStatus
from routebook.schemas.errors import NotFound, Unreachable, did_you_mean
from routebook.services.web.console.charts import WENT_WRONG
from routebook.services.web.console.page import Backend, Values
from routebook.services.web.console.traffic import measure
from routebook.store.results import find_result
from routebook.store.task_index import OPEN, TaskIndex, TaskRow
from routebook.store.task_search import Query, search

_LATEST_TASKS = 2_000  # of all agents, in which a run of failures is looked for
_LATEST_DOUBTS = 5_000
_FAILURES_LISTED = 5
_FAILING_AFTER = 3  # failures in a row; one is enough where the call itself failed
_CALL_FAILED = ("undeliverable", "unknown")
_STATUS_TIMEOUT_S = 2


class AgentHealth(Struct, frozen=True):
    status: AgentStatus
    state: str  # the status's, or "failing"
    cause: str | None


class ConfusedAgent(Struct, frozen=True):
    agent: str
    doubts: int  # tasks for which the router hesitated between the two
    corrections: int  # tasks that a person moved from one to the other


async def agents(backend: Backend, request: Request, values: Values) -> None:
    status = await backend.ask("status", Command(), SystemStatus, _STATUS_TIMEOUT_S)
    now, failed = now_ms(), Query(named={"status": WENT_WRONG})
    healths = await _healths(backend, status.agents)
    values.update(
        status=status,
        agents=sorted(healths, key=lambda each: (each.state == "up", not each.status.queued)),
        traffic=await measure(backend.index, Query(), now - HOUR_MS, now + 1),
        failed=await measure(backend.index, failed, now - HOUR_MS, now + 1),
    )


async def agent(backend: Backend, request: Request, values: Values) -> None:
    name = values["name"] = request.query_params.get("name", "")
    values["is_behind"] = await backend.is_behind()
    index, registered = backend.index, backend.state.registry.agents
    if name not in registered:
        hint = did_you_mean(name, registered) or "it may have been removed"
        raise NotFound(f'there is no agent "{name[:100]}"; {hint}')
    own: dict[str, tuple[str, ...]] = {"agent": (name,)}
    now, health = now_ms(), None
    with suppress(Unreachable):  # which the banner reports
        status = await backend.ask("status", Command(), SystemStatus, _STATUS_TIMEOUT_S)
        healths = await _healths(backend, [each for each in status.agents if each.name == name])
        health = next(iter(healths), None)
    failed = await search(index, Query(named=own | {"status": WENT_WRONG}), limit=_FAILURES_LISTED)
    errors = await asyncio.gather(*(_error_of(backend, row) for row in failed.rows))
    values.update(
        health=health,
        traffic=await measure(index, Query(named=own), now - DAY_MS, now + 1),
        failures=list(zip(failed.rows, errors, strict=True)),
        failure_count=failed.total,
        confusions=_confusions(index, name),
        agent=registered[name],
    )


async def _healths(backend: Backend, statuses: list[AgentStatus]) -> list[AgentHealth]:
    """Add a cause to each state, and mark the agents whose latest tasks failed."""
    latest = defaultdict[str, list[TaskRow]](list)
    newest = f"status != '{OPEN}' ORDER BY sequence DESC LIMIT ?"
    for row in backend.index.select(newest, _LATEST_TASKS):
        if row.at > now_ms() - HOUR_MS:
            latest[row.agent].append(row)
    healths = []
    for status in statuses:
        state, cause, rows = str(status.state), status.problem, latest[status.name]
        if state == "up" and _is_failing(rows):
            state, error = "failing", await _error_of(backend, rows[0])
            cause = f"its last task ended as {rows[0].status}" + (f": {error}" if error else "")
        elif state == "down" and not cause:
            cause = f"no connection could be made to {status.url}"
        healths.append(AgentHealth(status, state, cause))
    return healths


def _is_failing(newest_first: list[TaskRow]) -> bool:
    statuses = [row.status for row in newest_first[:_FAILING_AFTER]]
    in_a_row = sum(status in WENT_WRONG for status in statuses) == _FAILING_AFTER
    return in_a_row or (bool(statuses) and statuses[0] in _CALL_FAILED)


async def _error_of(backend: Backend, row: TaskRow) -> str:
    with suppress(ValueError):  # a broken Result
        result = None if row.erased else await find_result(backend.bus, row.task_id, whole=False)
        if result:
            return result.error.message if result.error else result.text
    return ""


def _confusions(index: TaskIndex, name: str) -> list[ConfusedAgent]:
    """Return the agents that this one is mistaken for, or nearly so, the commonest first."""
    doubts, corrections = Counter[str](), Counter[str]()
    latest = "SELECT sequence FROM tasks WHERE rival != '' ORDER BY sequence DESC LIMIT ?"
    own = f"sequence IN ({latest}) AND agent != '' AND ? IN (agent, rival)"
    for row in index.select(own, _LATEST_DOUBTS, name):
        counts = corrections if row.certainty == "corrected" else doubts
        counts[row.rival if row.agent == name else row.agent] += 1
    ranked = (doubts + corrections).most_common()
    return [ConfusedAgent(other, doubts[other], corrections[other]) for other, _ in ranked]
