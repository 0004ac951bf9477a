"""The tasks that wait for a person: held ones, and then unsure ones that have ended."""

import heapq
from collections import Counter

from msgspec import Struct

from routebook.routing.decisions import hold_in_words
from routebook.routing.review import may_choose
from routebook.routing.state import State
from routebook.schemas.rules import ONE
from routebook.store.task_index import OPEN, TaskIndex, TaskRow

UNSURE_CONSIDERED = 2_000  # the latest
_ALTERNATIVES = 3
_UNLABELLED = f"""unsure AND NOT was_held AND belongs_with = '' AND NOT erased AND attempts
    AND status NOT IN ('{OPEN}', 'invalid') AND method != 'split'"""


class ReviewItem(Struct, frozen=True):
    """A task, with the choices that a person has for it."""

    row: TaskRow
    agent: str | None  # the one that is proposed, or that had it
    alternatives: list[str]
    held_because: str | None = None  # None: it has ended, and can only be given feedback


def review_item(state: State, row: TaskRow) -> ReviewItem | None:
    """Return None for a task that can take neither a review nor feedback."""
    if (task := state.tasks.get(row.task_id)) and (hold := task.hold):
        allowed = [name for name in hold.alternatives if may_choose(state, task, name)]
        because = hold_in_words(hold.reason, hold.agent)
        return ReviewItem(row, hold.agent, allowed[:_ALTERNATIVES], because)
    if row.erased or row.status in (OPEN, "invalid") or row.method == "split":
        return None
    agent, rival = (n if n in state.registry.agents else None for n in (row.agent, row.rival))
    return ReviewItem(row, agent, [rival] if rival and rival != agent else [])


def held_tasks(state: State, index: TaskIndex, limit: int) -> tuple[list[TaskRow], int]:
    """Return the first held tasks, oldest first, and how many there are."""
    held = [(task.hold.number, task_id) for task_id, task in state.tasks.items() if task.hold]
    rows = (index.find(task_id) for _, task_id in heapq.nsmallest(limit, held))
    return [row for row in rows if row], len(held)


def unsure_tasks(index: TaskIndex) -> list[TaskRow]:
    """Return the latest unsure tasks that nobody has labelled, the most useful to learn from first.

    A label is worth more the less sure the router was, and the more often it hesitates between
    the same two agents. Each further task of one pair is worth less, so that the pairs take turns.
    """
    rows = index.select(f"{_UNLABELLED} ORDER BY sequence DESC LIMIT ?", UNSURE_CONSIDERED)
    rows.sort(key=lambda row: row.confidence)
    sizes, seen = Counter(map(_pair, rows)), Counter[frozenset[str]]()

    def worth(row: TaskRow) -> float:
        seen[pair := _pair(row)] += 1
        # Where no agent was chosen, the confidence is not that of a choice.
        doubt = 1 - row.confidence / ONE if row.agent else 0.5
        return float(doubt * sizes[pair] ** 0.5 / seen[pair])

    return sorted(rows, key=worth, reverse=True)


def _pair(row: TaskRow) -> frozenset[str]:
    return frozenset((row.agent, row.rival))
