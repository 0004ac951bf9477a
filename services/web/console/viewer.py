"""Who is looking at a page, and what that person may see and do."""

import hmac
from dataclasses import dataclass

from starlette.requests import Request

from routebook.broker.owner import declared_name
from routebook.schemas.access import User
from routebook.services.access.roles import ALL, RIGHTS
from routebook.services.web.host import OwnerKey
from routebook.store.task_index import TaskRow


@dataclass(frozen=True)
class Viewer:
    user: User | None  # None: the owner, or on a server without a token, anyone on this machine
    owner_key: OwnerKey | None  # set where the server has no token; an action must then show it

    @classmethod
    def of(cls, request: Request) -> "Viewer":
        return cls(request.auth, request.app.state.owner_key)

    @property
    def name(self) -> str:
        """The name under which an action is logged."""
        return self.user.name if self.user else declared_name()

    @property
    def reads_everything(self) -> bool:
        return not self.user or RIGHTS[self.user.role].reads == "everything"

    @property
    def sends_tasks(self) -> bool:
        return not self.user or RIGHTS[self.user.role].sends_tasks

    def may_call(self, verb: str) -> bool:
        verbs = RIGHTS[self.user.role].verbs if self.user else ALL
        return verbs == ALL or verb in verbs

    def may_read(self, row: TaskRow) -> bool:
        """Whether the viewer may read a task. A reviewer may read only held or unsure ones."""
        return self.reads_everything or row.unsure or row.was_held

    def accepts_key(self, key: str) -> bool:
        wanted = self.owner_key
        return not wanted or hmac.compare_digest(key.strip().encode(), wanted.secret.encode())
