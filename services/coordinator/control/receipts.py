"""Answers the control verb `receipt`."""

import asyncio

from routebook.schemas.control import AskReceipt, SealedReceipt
from routebook.schemas.limits import KIB
from routebook.services.coordinator.control.lookups import await_known
from routebook.services.coordinator.effects.signer import Signer
from routebook.services.coordinator.leader import Leader
from routebook.store.keys import Keys
from routebook.store.pace import wait_until
from routebook.store.results import find_result

_PAGE_BYTES = 64 * KIB  # of the log; routing goes on between pages
_AT_ONCE = 2  # each holds a state of its own
_FINISHED_WAIT_S = 2.0


class ReceiptIssuer:
    def __init__(self, leader: Leader, keys: Keys, signer: Signer) -> None:
        self._leader, self._keys, self._signer = leader, keys, signer
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def issue(self, request: AskReceipt) -> SealedReceipt:
        """Return the sealed receipt of a task."""
        from routebook.replay.receipts.issue import issue_receipt
        from routebook.replay.sources import LiveLog

        bus, index, task_id = self._leader.bus, self._leader.index, request.task_id
        await await_known(self._leader, task_id)
        await self._await_finished(task_id)
        async with self._slots:
            head = await self._signer.checkpoint()
            sequences = {task_id: index.sequence_of(task_id) or 0}
            log = LiveLog(bus, sequences=sequences, page_bytes=_PAGE_BYTES)
            key = self._keys.signing_key(head.public_key)
            sealed = await issue_receipt(request, log, index.tree, head, key)
        return SealedReceipt(sealed.decode())

    async def _await_finished(self, task_id: str) -> None:
        """If the task's Result is stored, wait briefly for the leader to log it."""
        open_tasks = self._leader.state.tasks
        if task_id in open_tasks and await find_result(self._leader.bus, task_id, whole=False):
            await wait_until(lambda: task_id not in open_tasks, _FINISHED_WAIT_S)
