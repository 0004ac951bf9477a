"""The client's methods for review: list the held tasks, approve one, deny one."""

from routebook.broker.bus import Bus
from routebook.broker.owner import declared_name
from routebook.broker.requests import command
from routebook.schemas import control
from routebook.schemas.tasks import check_id


class ReviewControls:
    _bus: Bus

    async def review(
        self,
        task_id: str | None = None,
        *,
        route: str | None = None,
        after: int = 0,
        limit: int = 50,
    ) -> control.HeldPage:
        """Return a page of the held tasks, oldest first, or one of them with its whole content.

        For the next page, give this page's `next` as `after`.
        """
        request = control.ListHeld(task_id and check_id(task_id), route, after, limit)
        return await command(self._bus, "review", request, control.HeldPage)

    async def approve(
        self,
        task_id: str,
        agent: str | None = None,
        *,
        attempt: int | None = None,
        by: str | None = None,
    ) -> control.Reviewed:
        """Let a held task go to the proposed agent, or to `agent`.

        With `attempt`, this is refused if the task has since been held for another choice.
        `by` names the reviewer where the connection has no user's name.
        """
        request = control.Approve(check_id(task_id), attempt, declared_name(by), agent)
        return await command(self._bus, "approve", request, control.Reviewed)

    async def deny(
        self, task_id: str, *, attempt: int | None = None, by: str | None = None
    ) -> control.Reviewed:
        """End a held task with the status `denied`. The options are those of `approve`."""
        request = control.Deny(check_id(task_id), attempt, declared_name(by))
        return await command(self._bus, "deny", request, control.Reviewed)

    async def waiting_for(self, task_id: str) -> control.Waiting:
        """Say what a task waits for, such as a reviewer or an agent that is down."""
        request = control.AskWaiting(check_id(task_id))
        return await command(self._bus, "waiting", request, control.Waiting, timeout_s=10)
