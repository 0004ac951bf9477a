import pytest

import routebook
from tests.services.coordinator import test_splitting
from tests.services.coordinator.test_splitting import BOTH, asks

desk = test_splitting.desk


async def test_a_task_that_asks_is_not_retried_if_a_child_has_completed(desk):
    await desk.start()
    completed = await desk.book.ask(BOTH)
    desk.agent.script = asks
    half_done = await desk.book.ask(BOTH)
    desk.address.script = asks
    all_ask = await desk.book.ask(BOTH)

    with pytest.raises(routebook.Refused, match=half_done.children[0].task_id):
        await desk.book.retry(half_done.task_id)
    for result in (completed, all_ask):  # as for a task that was not split
        assert (await desk.book.result(await desk.book.retry(result.task_id))).children
