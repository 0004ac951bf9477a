"""Joins the Results of a split task's children into the task's own."""

from typing import Any

from routebook.broker.bus import Bus
from routebook.routing.children import ASKING
from routebook.routing.state import ChildState
from routebook.schemas.errors import DamagedLog
from routebook.schemas.free_json import encode_exactly
from routebook.schemas.limits import RESULT_BYTES
from routebook.schemas.messages import Child, Problem, Result, Status
from routebook.schemas.subjects import split_id
from routebook.store.results import read_result

_ERROR_CHARS = 400  # of each child


async def join(
    bus: Bus, task_id: str, status: Status, children: list[ChildState], results_read: int
) -> Result:
    joined, texts, problems = Result(task_id=task_id, status=status), [], []
    message_parts: list[Any] = []
    free_bytes = RESULT_BYTES
    for number, child in enumerate(children, 1):
        assert child.status
        own_id = split_id(child.task)[1]
        joined.children.append(Child(own_id, child.agent, child.status))
        name = f"request {number} (task {own_id})"
        result = await _read(bus, child.task, results_read)
        size_bytes = len(encode_exactly(result)) if result and result.body_ref else 0
        if result is None or size_bytes > free_bytes:
            why = "is too large to join; read its own Result" if result else "is no longer stored"
            problems.append(f"the answer to {name} {why}")
            continue
        free_bytes -= size_bytes
        texts.append(result.text)
        joined.artifacts += _artifacts_of(result, number)
        if child.status != "completed":
            message_parts += _message_parts(result)
        if child.status not in ("completed", *ASKING):
            cause = f": {result.error.message[:_ERROR_CHARS]}" if result.error else ""
            problems.append(f"{name} ended {child.status}{cause}")
    joined.text = "\n\n".join(filter(None, texts))
    joined.message = {"role": "ROLE_AGENT", "parts": message_parts} if message_parts else None
    joined.error = Problem("incomplete", "\n".join(problems)) if problems else None
    return joined


async def _read(bus: Bus, task_id: str, results_read: int) -> Result | None:
    try:
        return await read_result(bus, task_id, results_read)
    except (DamagedLog, ValueError):
        return None


def _artifacts_of(result: Result, number: int) -> list[dict[str, Any]]:
    """Return a child's artifacts.

    A bare message becomes one, so that all answers keep their order.
    """
    artifacts = result.artifacts
    if not artifacts and result.status == "completed" and (parts := _message_parts(result)):
        artifacts = [{"parts": parts}]
    return [
        one | {"artifactId": f"{number}-{one.get('artifactId', 'answer')}"} for one in artifacts
    ]


def _message_parts(result: Result) -> list[Any]:
    parts = (result.message or {}).get("parts")
    return parts if isinstance(parts, list) else []
