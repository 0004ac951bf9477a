"""The client's methods that control a Routebook and read its log."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import msgspec

from routebook.broker.bus import Bus
from routebook.broker.owner import declared_name
from routebook.broker.requests import command
from routebook.client import reruns
from routebook.client.examples import ExampleControls
from routebook.client.outgoing import TaskFields, TaskLike, prepare
from routebook.client.publishing import Publisher
from routebook.client.reviews import ReviewControls
from routebook.schemas import control
from routebook.schemas.errors import InvalidInput
from routebook.schemas.tasks import check_id
from routebook.store.results import find_result

if TYPE_CHECKING:
    from routebook.replay.archiving import ArchiveReport
    from routebook.replay.explain import Explanation
    from routebook.replay.receipts.save import SavedReceipt
    from routebook.replay.recompute import ReplayReport
    from routebook.replay.task_lists import Filter
    from routebook.replay.user_export import UserExport
    from routebook.schemas.task_lists import ListedTask
    from routebook.store.repair import RepairReport

_ERASE_TIMEOUT_S = 3_600  # one person may have very many tasks


class Controls(ExampleControls, ReviewControls):
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._publisher = Publisher(bus)

    async def preview(
        self, task: TaskLike = None, /, *, route: str | None = None, **fields: Unpack[TaskFields]
    ) -> control.Previewed:
        """Say where the task would go now, and why. Nothing is sent or logged; no LLM is asked."""
        outgoing = prepare(task, route, fields)
        request = control.Preview(msgspec.Raw(outgoing.data), outgoing.route)
        return await command(self._bus, "preview", request, control.Previewed)

    async def cancel(self, task_id: str) -> control.Canceled:
        """Stop a task. If an agent has begun it, the agent is asked to stop it.

        If the task has ended with a question, no later turn is taken as the answer.
        """
        request = control.Cancel(check_id(task_id))
        return await command(self._bus, "cancel", request, control.Canceled)

    async def retry(self, task_id: str) -> str:
        """Send a task that has ended again, and return its new id.

        While an earlier retry of it is still open, this returns that one's id.
        """
        result = await reruns.ended(self._bus, check_id(task_id))
        new_id = reruns.next_id(result.full_id)
        while await find_result(self._bus, new_id, whole=False):
            new_id = reruns.next_id(new_id)
        await self._publisher.publish(await reruns.copy_of(self._bus, result, new_id), None)
        return new_id

    async def feedback(
        self,
        task_id: str,
        agent: str,
        *,
        rerun: bool = False,
        teach: bool = False,
        by: str | None = None,
    ) -> control.Noted:
        """Record that the task belonged with `agent`.

        `rerun` runs it there, once, as `rerun_id`. `teach` keeps its text as a routing example.
        """
        request, copy = control.Feedback(check_id(task_id), agent, teach, declared_name(by)), None
        if rerun:
            result = await reruns.ended(self._bus, task_id)
            rerun_id = reruns.next_id(result.full_id, agent)
            copy = await reruns.copy_of(self._bus, result, rerun_id, agent)
        noted = await command(self._bus, "feedback", request, control.Noted)
        if copy is None:
            return noted
        await self._publisher.publish(copy, None)
        return msgspec.structs.replace(noted, rerun_id=copy.task_id)

    async def erase(
        self,
        task_id: str | None = None,
        *,
        conversation: str | None = None,
        user: str | None = None,
    ) -> control.Erasure:
        """Overwrite the content of a task, of a conversation, or of all tasks with one `user_id`.

        The decisions still replay and verify. A user's open tasks stay, in `open_task_ids`.
        """
        if sum(map(bool, (task_id, conversation, user))) != 1:
            raise InvalidInput("name one thing to erase: a task's id, a conversation or a user")
        request = control.Erase(
            check_id(task_id) if task_id else None, conversation or None, user or None
        )
        return await command(self._bus, "erase", request, control.Erasure, _ERASE_TIMEOUT_S)

    async def tasks(
        self, /, *, limit: int | None = None, with_content: bool = False, **filters: "Filter"
    ) -> AsyncGenerator["ListedTask", None]:
        """Yield the tasks that pass the filters of `routebook tasks`, newest first."""
        from routebook.replay.sources import LiveLog
        from routebook.replay.task_lists import list_tasks

        async with aclosing(list_tasks(LiveLog(self._bus), filters, limit, with_content)) as pages:
            async for page in pages:
                for task in page:
                    yield task

    async def export(self, file: str | Path, *, user: str) -> "UserExport":
        """Write all tasks with this `user_id` as a file that can be handed to that person."""
        from routebook.replay.user_export import export_user

        return await export_user(self._bus, user, Path(file))

    async def replay(
        self,
        task_id: str | None = None,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        rematch: bool = False,
    ) -> "ReplayReport":
        """Make one task's decisions again from the log, or every task's, and compare."""
        from routebook.replay.recompute import replay
        from routebook.replay.sources import LiveLog

        task_id = task_id if task_id is None else check_id(task_id)
        return await replay(LiveLog(self._bus), task_id, since=since, until=until, rematch=rematch)

    async def explain(self, task_id: str) -> "Explanation":
        """Explain why the task went where it did, and what became of it."""
        from routebook.replay.explain import explain
        from routebook.replay.sources import LiveLog

        return await explain(LiveLog(self._bus), check_id(task_id))

    async def receipt(
        self,
        task_id: str,
        file: str | Path,
        *,
        with_content: bool = False,
        checkpoints: Sequence[str | Path] = (),
    ) -> "SavedReceipt":
        """Write a file that proves this task's events and says nothing of any other task.

        `checkpoints` are files that the auditor holds. The receipt is then tied to them.
        """
        from routebook.replay.receipts.save import save_receipt
        from routebook.replay.sources import LiveLog
        from routebook.replay.trusted import read_checkpoints

        log, kept = LiveLog(self._bus), read_checkpoints(map(Path, checkpoints))
        return await save_receipt(
            log, check_id(task_id), Path(file), with_content=with_content, checkpoints=kept
        )

    async def archive(
        self,
        destination: str | Path,
        *,
        before: datetime,
        with_content: bool = False,
        drop_content: bool = False,
    ) -> "ArchiveReport":
        """Move what was logged before that time to a folder, or to `s3://BUCKET/PREFIX`.

        Choose one: `with_content` moves the finished tasks' content too; `drop_content` deletes it.
        """
        from routebook.replay.archiving import archive

        return await archive(
            self._bus, destination, before, with_content=with_content, drop_content=drop_content
        )

    async def pause(self, agent: str) -> None:
        """Send the agent no more tasks until `resume`. Those that it has begun go on."""
        await command(self._bus, "pause", control.Switch(agent), object)

    async def resume(self, agent: str) -> None:
        await command(self._bus, "resume", control.Switch(agent), object)

    async def repair(
        self, keys: str | Path = "routebook-data/keys", *, yes: bool = False
    ) -> "RepairReport":
        """Say what is damaged and what a repair would do. With `yes`, do it.

        `keys` is the coordinators' key folder. No coordinator may run during a repair.
        """
        from routebook.replay.repairing import repair

        return await repair(self._bus, Path(keys), yes=yes)

    async def status(self) -> control.SystemStatus:
        return await command(self._bus, "status", {}, control.SystemStatus, timeout_s=10)

    async def agents(self) -> list[control.AgentStatus]:
        return (await self.status()).agents

    async def config(self) -> dict[str, Any]:
        """Return the configuration in force, shaped like `routebook.toml`, and its `revision`."""
        from routebook.schemas.config import config_dict
        from routebook.store.examples import configured_agents
        from routebook.store.states import load_state

        registry = (await load_state(self._bus)).registry
        agents = await configured_agents(self._bus, registry)
        tables = config_dict(agents, registry.routes.values(), registry.settings)
        return {"revision": registry.revision, **tables}

    async def apply(
        self,
        file: str | Path | control.Apply,
        *,
        prune: bool = False,
        by: str | None = None,
        message: str = "",
    ) -> control.Applied:
        """Apply a `routebook.toml` as one revision. Only `prune` removes what it leaves out."""
        from routebook.client.configs import read_config

        config = file if isinstance(file, control.Apply) else read_config(file)
        return await self._apply(config, prune=prune, by=by, message=message)

    async def add_agent(
        self, /, name: str, url: str | None = None, **options: Any
    ) -> control.Applied:
        """Add an agent, or change the given keys of one. None resets a key to its default.

        `options` are the keys of its table in `routebook.toml`.
        """
        from routebook.client.configs import with_card_file
        from routebook.schemas.config import parse_agent_change

        agent, fields = parse_agent_change(name, options | ({"url": url} if url else {}))
        return await self._apply(control.Apply(agents=(with_card_file(agent),), only_fields=fields))

    async def remove_agent(
        self, name: str, *, by: str | None = None, message: str = ""
    ) -> control.Applied:
        """Remove an agent. Its running calls finish, and its waiting tasks are routed again."""
        return await self._apply(control.Apply(remove_agents=(name,)), by=by, message=message)

    async def add_route(self, /, name: str, **options: Any) -> control.Applied:
        """Add or replace a route. `options` are the keys of its table in `routebook.toml`."""
        from routebook.schemas.config import parse_route

        return await self._apply(control.Apply(routes=(parse_route(name, options),)))

    async def _apply(
        self, config: control.Apply, by: str | None = None, **changes: Any
    ) -> control.Applied:
        request = msgspec.structs.replace(config, by=declared_name(by), **changes)
        return await command(self._bus, "apply", request, control.Applied, timeout_s=300)
