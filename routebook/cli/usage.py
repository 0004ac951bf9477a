"""Rewords the argument parser's errors, so that they say what to type."""

import os
import shlex

from cyclopts import App, CycloptsError, MissingArgumentError, UnusedCliTokensError

from routebook.cli.printing import one_line

_TAKE_A_TEXT = ("send", "route")


def usage_message(error: CycloptsError, app: App, arguments: list[str]) -> str:
    command = f"routebook {arguments[0]}" if arguments[0] in app else "routebook"
    return one_line(f"{_cause(error, app, arguments)} (see `{command} --help`)")


def from_hint(file: str) -> str:
    return f"to read that file, write --from {shlex.quote(file)}"


def is_path(word: str) -> bool:
    return os.path.exists(word)  # noqa: PTH110 (Path.exists raises if the name is too long)


def _cause(error: CycloptsError, app: App, arguments: list[str]) -> str:
    cause = one_line(error).partition(" Available commands:")[0].removesuffix(".")
    if any(word.startswith("-") and " " in word and word in cause for word in arguments):
        return "a text that starts with a hyphen goes last, after --"
    if isinstance(error, UnusedCliTokensError) and error.unused_tokens and arguments[0] in app:
        return _unexpected(error.unused_tokens, app, arguments[0])
    if isinstance(error, MissingArgumentError) and (argument := error.argument):
        is_named = any(name in arguments for name in argument.names)
        return f"{argument.name} {'needs a value' if is_named else 'is missing'}"
    return cause


def _unexpected(words: list[str], app: App, command: str) -> str:
    options = {name for each in app[command].assemble_argument_collection() for name in each.names}
    cause = f"unexpected {' '.join(words)!r}"
    if "-c" in options and words[0].endswith(".toml"):
        return f"{cause}; to use that file, write -c {shlex.quote(words[0])}"
    if "--from" in options and (words[0].endswith(".jsonl") or is_path(words[0])):
        return f"{cause}; {from_hint(words[0])}"
    if command in _TAKE_A_TEXT:
        return f"{cause}; put the whole text in quotes"
    return cause
