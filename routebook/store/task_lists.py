"""Lists the tasks that pass a search's filters, a page at a time, without counting the rest."""

import time

from msgspec.structs import asdict

from routebook.schemas.clock import to_datetime
from routebook.schemas.config_values import ONE
from routebook.schemas.subjects import split_id
from routebook.schemas.task_lists import ListedTask, TaskPage
from routebook.store.pace import Pace
from routebook.store.task_blocks import Block
from routebook.store.task_index import TaskIndex, TaskRow
from routebook.store.task_search import Query

_PAGE_S = 0.5  # a search for something rare returns what it has by then


class _Earlier(Query, frozen=True):
    """A query that skips the blocks which earlier pages have covered."""

    before: int = 2**63 - 1

    def _may_match(self, block: Block) -> bool:
        return block.sequences[0] < self.before and super()._may_match(block)


async def list_page(index: TaskIndex, query: Query, before: int | None, limit: int) -> TaskPage:
    """Return up to `limit` of the latest matches whose sequence is below `before`."""
    earlier = (
        _Earlier(**asdict(query)) if before is None else _Earlier(**asdict(query), before=before)
    )
    page: list[int] = []
    pace, due, resume = Pace(), time.monotonic() + _PAGE_S, None
    for block, columns in earlier.matches(index):
        sequences = columns["sequence"]
        page += sequences[sequences < earlier.before][::-1][: limit - len(page)].tolist()
        if len(page) == limit or time.monotonic() > due:
            resume = page[-1] if len(page) == limit else block.sequences[0]
            break
        await pace.yield_if_due()
    listed = "sequence IN (SELECT value FROM json_each(?)) ORDER BY sequence DESC"
    return TaskPage([_listed(row) for row in index.select(listed, str(page))], resume)


def _listed(row: TaskRow) -> ListedTask:
    return ListedTask(
        task_id=row.task_id,
        parent=row.parent and split_id(row.parent)[1],
        received_at=to_datetime(row.at),
        route=row.route or None,
        status=row.status,
        agent=row.agent or None,
        method=row.method or None,
        confidence=row.confidence / ONE if row.method else None,
        unsure=bool(row.unsure),
        attempts=row.attempts,
        duration_ms=row.took_ms,
        tokens_in=row.tokens_in,
        tokens_out=row.tokens_out,
        erased=bool(row.erased),
        task_sequence=row.sequence,
    )
