"""Shows Results to a person."""

import os
import shlex
import sys

from routebook.cli.printing import json_line, one_line, print_json, say, warn
from routebook.schemas.messages import Progress, Result

_NEXT_STEP = {
    "erased": "The task's content has been erased, and its id never runs again.",
    "unroutable": "See: routebook explain {}",
    "undeliverable": "No agent received it, so this is safe: routebook retry {}",
    "unknown": "The agent may have acted; check that before: routebook retry {}",
}


def succeeded(result: Result) -> bool:
    """Whether a task succeeded. A question counts, since some agents end every turn with one."""
    return result.status in ("completed", "input_required")


def result_line(result: Result) -> str:
    text = result.error.message if result.error else result.text
    return "  ".join(
        [
            one_line(result.full_id),
            f"{result.status:<14}",
            one_line(result.agent or "-"),
            one_line(text[:2000], 200),
        ]
    )


class AnswerPrinter:
    """Prints one task's answer to standard output, and its progress and status to stderr."""

    def __init__(self, *, json: bool) -> None:
        self._json = json
        # A chunk can be missed. A pipe gets only the Result, so that what it holds is whole.
        self._streams = not json and (sys.stdout.isatty() or _outputs_are_merged())
        self._write_chunk = say if self._streams else warn
        self._chunks: list[str] = []
        self._in_line = False

    def show(self, progress: Progress) -> None:
        if progress.kind == "chunk" and progress.text:
            self._chunks.append(progress.text)
            self._write_chunk(progress.text, end="")
            self._in_line = not progress.text.endswith("\n")
        elif progress.text:
            self._end_line()
            warn(one_line(f"{progress.agent}: {progress.text}"))

    def finish(self, result: Result) -> int:
        """Print the Result, and return the exit status."""
        self._end_line()
        if self._json:
            print_json(result)
        else:
            if result.text and not (self._streams and "".join(self._chunks) == result.text):
                say(result.text)
            _print_other_parts(result)
            warn(_summary(result))
        return 0 if succeeded(result) else 1

    def _end_line(self) -> None:
        if self._in_line:
            self._write_chunk("")
            self._in_line = False


def _outputs_are_merged() -> bool:
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:
        return False


def _print_other_parts(result: Result) -> None:
    for holder in [*result.artifacts, result.message or {}]:
        for part in holder.get("parts") or ():
            if "data" in part:
                print(json_line(part["data"]))
            elif "url" in part or "raw" in part:
                place = part.get("url") or "its bytes are in the Result; use --json"
                say(one_line(f"file {part.get('filename', '')}: {place}"))


def _summary(result: Result) -> str:
    facts = [result.status, result.agent, f"task {result.task_id}"]
    if result.duration_ms is not None:
        facts.append(f"{result.duration_ms:,} ms")
    lines = [one_line(" · ".join(filter(None, facts)))]
    lines += [
        one_line(f"  {c.status} · {c.agent or 'no agent'} · task {c.task_id}")
        for c in result.children
    ]
    if result.error:
        lines.append(result.error.message)
    if result.status in ("input_required", "auth_required"):
        lines.append(
            f"Answer with: routebook send TEXT --conversation {shlex.quote(result.conversation)}"
            if result.conversation
            else "To be able to answer an agent's question, send with --conversation NAME."
        )
    if step := _NEXT_STEP.get(result.status):
        lines.append(step.format(shlex.quote(result.task_id)))
    return "\n".join(lines)
