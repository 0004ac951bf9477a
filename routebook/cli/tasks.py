"""Commands about tasks that were sent: `cancel`, `feedback` and `erase`."""

from typing import Annotated

from routebook.cli.options import ID, NATS, Json, Nats, person_in
from routebook.cli.printing import one_line, print_json, say, warn
from routebook.replay.wording import count
from routebook.schemas.errors import InvalidInput

_CANCELED = {
    "canceled": "Canceled {}.",
    "requested": "Asked the agent to stop {}; its Result will say how it ended.",
    "already_finished": "The task {} had already ended.",
}


async def cancel(task_id: Annotated[str, ID], /, *, json: Json = False, nats: Nats = NATS) -> None:
    """Stop a task. If an agent has begun it, that agent is asked to stop."""
    async with nats.connect() as book:
        canceled = await book.cancel(task_id)
    print_json(canceled) if json else say(_CANCELED[canceled.outcome].format(one_line(task_id)))


async def feedback(
    task_id: Annotated[str, ID],
    /,
    *,
    agent: str,
    rerun: bool = False,
    teach: bool = False,
    json: Json = False,
    nats: Nats = NATS,
) -> None:
    """Record that a task went to the wrong agent.

    routebook feedback 3f9c2a --agent billing --rerun --teach

    Parameters
    ----------
    agent
        The agent that should have had it.
    rerun
        Also run the task there, once, under a new id.
    teach
        Also keep its text as a routing example, so that tasks like it go there.
    """
    async with nats.connect() as book:
        noted = await book.feedback(task_id, agent, rerun=rerun, teach=teach)
    if json:
        return print_json(noted)
    instead = f", not {noted.wrong}" if noted.wrong else ""
    say(one_line(f"Noted: {task_id} belonged with {noted.right}{instead}."))
    if noted.taught:
        say("Its text is now a routing example.")
    if noted.rerun_id:
        say(one_line(f"It runs there as {noted.rerun_id}; `routebook result` prints its answer."))
    return None


async def erase(
    task_id: Annotated[str | None, ID] = None,
    /,
    *,
    conversation: str | None = None,
    user_id: str | None = None,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Permanently overwrite a task's content and Result. Its decisions still replay and verify.

    Its retries and reruns are erased too. Copies at agents, at LLMs and in backups are out of
    reach.

    Parameters
    ----------
    conversation
        Erase every turn of this conversation.
    user_id
        Erase every task of this person; open ones are named, and the exit status is then 1.
        --user means the same, unless it goes with a password.
    """
    user_id, nats = person_in(user_id, nats)
    if sum(map(bool, (task_id, conversation, user_id))) != 1:
        raise InvalidInput("give a task's id, --conversation or --user-id, and only one of them")
    async with nats.connect() as book:
        erasure = await book.erase(task_id, conversation=conversation, user=user_id)
    if json:
        print_json(erasure)
    else:
        lines = [f"Erased {one_line(id)}" for id in erasure.task_ids]
        if erasure.duplicates:
            lines.append(f"Erased {count(erasure.duplicates, 'duplicate')} of others' tasks")
        say("\n".join(lines) or "Nothing was erased.")
    for open_id in erasure.open_task_ids:
        warn(f"Still open, so not erased: {one_line(open_id)}")
    if erasure.open_task_ids:
        warn("Wait for open tasks or cancel them, and then run this again.")
    warn_of_same_user_id(erasure.same_id_elsewhere)
    return 1 if erasure.open_task_ids else 0


def warn_of_same_user_id(user_ids: list[str]) -> None:
    for user_id in user_ids:
        warn(one_line(f"Left out: a producer has the same user_id; give --user-id {user_id}"))
