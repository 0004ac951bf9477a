"""The review queue, and the actions: approve, deny, correct, and download a receipt."""

import re

from starlette.requests import Request
from starlette.responses import Response

from routebook.broker.bus import Denied
from routebook.broker.requests import command
from routebook.client.asynchronous import Client
from routebook.schemas.control import AskReceipt, SealedReceipt
from routebook.schemas.errors import InvalidInput
from routebook.schemas.tasks import check_id, text_of
from routebook.services.web.console.page import HEADERS, Backend, Values, form_of, whole_number
from routebook.services.web.console.review_queue import (
    UNSURE_CONSIDERED,
    ReviewItem,
    held_tasks,
    review_item,
    unsure_tasks,
)
from routebook.services.web.console.task_page import Attachment, attachments_of
from routebook.services.web.console.viewer import Viewer

_QUEUE_ROWS = 25


async def review(backend: Backend, request: Request, values: Values) -> None:
    backend.check_connected()
    values["is_behind"] = await backend.is_behind()
    state = backend.state
    held, held_count = held_tasks(state, backend.index, _QUEUE_ROWS)
    unsure = unsure_tasks(backend.index)
    rows = [*held, *unsure][:_QUEUE_ROWS]
    items = [item for row in rows if (item := review_item(state, row))]
    tasks = await backend.content.tasks([item.row.sequence for item in items])
    first: list[tuple[ReviewItem, str, list[Attachment]]] = []
    repeats, texts = first.copy(), set[str]()
    for item in items:
        if task := tasks[item.row.sequence]:
            # The same text teaches nothing a second time, so it goes last.
            is_repeat = (text := text_of(task)) in texts and not item.held_because
            (repeats if is_repeat else first).append((item, text, attachments_of(task)))
            texts.add(text)
    values.update(
        items=first + repeats,
        held_count=held_count,
        unsure_count=len(unsure),
        has_more_unsure=len(unsure) == UNSURE_CONSIDERED,
        agents=state.registry.sorted_names,
    )


async def act(backend: Backend, request: Request, values: Values) -> Response | None:
    """Carry out a form's action over the viewer's own connection, so that the log names them."""
    viewer: Viewer = values["viewer"]
    form = await form_of(request)
    task_id = values["task_id"] = check_id(form.get("id", ""))
    verb, agent = form.get("verb", ""), form.get("agent", "").strip()
    if verb not in ("approve", "deny", "feedback", "receipt"):
        raise InvalidInput("the action must be approve, deny, feedback or receipt")
    await _check_rights(backend, viewer, verb, task_id, form.get("key", ""))
    caller = await backend.callers.of(request)
    attempt = whole_number(form.get("attempt"), "attempt")
    if verb == "receipt":
        sealed = await command(caller.own_bus, verb, AskReceipt(task_id), SealedReceipt)
        return _download(sealed.text, f"receipt-{task_id}.jsonl")
    if verb == "deny":
        await caller.client.deny(task_id, attempt=attempt, by=viewer.name)
        values["outcome"] = "Denied."
    elif not agent:
        raise InvalidInput("name the right agent")
    elif verb == "approve":
        reviewed = await caller.client.approve(task_id, agent, attempt=attempt, by=viewer.name)
        values["outcome"] = f"Sent to {agent}.{_learned(reviewed.taught)}"
    else:
        rerun = "rerun" in form and viewer.sends_tasks
        values["outcome"] = await _correct(backend, caller.client, viewer, task_id, agent, rerun)
    return None


async def _check_rights(
    backend: Backend, viewer: Viewer, verb: str, task_id: str, key: str
) -> None:
    if viewer.user and not viewer.may_call(verb):
        raise Denied(f"the role {viewer.user.role} may not do this")
    if viewer.owner_key and not viewer.accepts_key(key):
        raise Denied(f"this needs the owner's key, which is in {viewer.owner_key.file}")
    await backend.projection.current()
    row = backend.index.find(task_id)
    if not (viewer.reads_everything or (row and viewer.may_read(row))):
        raise Denied("a reviewer may act only on the tasks that were held or unsure")


async def _correct(
    backend: Backend, client: Client, viewer: Viewer, task_id: str, agent: str, rerun: bool
) -> str:
    """Record the right agent. That teaches the matcher unless the route has `learn = false`."""
    row = backend.index.find(task_id)
    route = backend.state.registry.routes.get(row.route) if row else None
    teach, rerun = not route or route.learn, rerun and not (row and row.agent == agent)
    noted = await client.feedback(task_id, agent, teach=teach, rerun=rerun, by=viewer.name)
    again = f" It runs there as {noted.rerun_id}." if noted.rerun_id else ""
    return f"Noted that it belongs with {agent}.{_learned(noted.taught)}{again}"


def _learned(is_taught: bool) -> str:
    return " The router learns from this." if is_taught else ""


def _download(text: str, name: str) -> Response:
    name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    disposition = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(text, 200, HEADERS | disposition, "application/jsonl")
