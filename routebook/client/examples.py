"""The client's methods for examples: import, list and forget."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable
from pathlib import Path

from routebook.broker.bus import Bus
from routebook.broker.owner import declared_name
from routebook.broker.requests import command
from routebook.client.labelled import Examples, LabelledReader
from routebook.client.tables import name_of
from routebook.schemas import control
from routebook.schemas.errors import InvalidInput, Refused

_POLL_S = 0.2
_TIMEOUT_S = 300


class ExampleControls:
    _bus: Bus

    async def learn(
        self,
        examples: Examples,
        *,
        source: str | None = None,
        text_column: str = "text",
        agent_column: str = "agent",
        on_bad_row: Callable[[str], None] | None = None,
        wait: bool = True,
    ) -> control.Learned:
        """Import a CSV, xlsx or JSON Lines file, or pairs of a text and its agent, as examples.

        `source` names them for `forget`; the default is the file's name, or "python". A bad row
        raises `InvalidInput`, and then none is imported, unless `on_bad_row` is given to be told
        of it. With `wait`, this returns once the matcher has learned them.
        """
        status = await command(self._bus, "status", {}, control.SystemStatus)
        names = {agent.name for agent in status.agents}
        reader = LabelledReader(names, text_column, agent_column, on_bad_row)
        rows = await asyncio.to_thread(reader.examples, examples)
        if source is None:
            source = _source_of(examples) if isinstance(examples, str | os.PathLike) else "python"
        request = control.Learn(rows, source, declared_name())
        learned = await command(self._bus, "learn", request, control.Learned, _TIMEOUT_S)
        if wait:
            async for _ in self.unread_examples():
                pass
        return learned

    async def unread_examples(self) -> AsyncGenerator[int, None]:
        """Yield how many examples the model has yet to read, until the matcher has learned all."""
        while (status := await self.examples()).learning:
            if status.problem:
                raise Refused(f"the examples are stored, but {status.problem}; it is tried again")
            yield status.unread
            await asyncio.sleep(_POLL_S)

    async def examples(self) -> control.ExampleStatus:
        """Say how many examples came from each source."""
        return await command(self._bus, "examples", {}, control.ExampleStatus)

    async def forget(
        self, source: str | None = None, *, texts: Iterable[str] = ()
    ) -> control.Forgotten:
        """Overwrite and unlearn the examples from `source`, and any that has one of the `texts`."""
        listed = [texts] if isinstance(texts, str) else list(texts)
        if source is None and not listed:
            raise InvalidInput("name a source or the texts to forget")
        request = control.Forget(source, listed, declared_name())
        return await command(self._bus, "forget", request, control.Forgotten, _TIMEOUT_S)


def _source_of(path: str | os.PathLike[str]) -> str:
    return name_of(Path(path).name)
