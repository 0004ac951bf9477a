"""Runs the `routebook` command inside this process, which is many times quicker than a new one."""

import asyncio
import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from routebook.cli import main


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


async def run(*words):
    """One at a time: the output streams are the whole process's."""

    def call():
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            try:
                main([str(word) for word in words])
            except SystemExit as stop:
                return Done(stop.code, out.getvalue(), err.getvalue())

    return await asyncio.to_thread(call)
