"""Reads a message as a Task, or says which field is wrong and why."""

import codecs
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec

from routebook.schemas import limits
from routebook.schemas.errors import InvalidInput
from routebook.schemas.free_json import decode_exactly, is_nested_beyond
from routebook.schemas.messages import Task
from routebook.schemas.subjects import full_id, split_id

T = TypeVar("T")


class InvalidTask(InvalidInput):
    """The message is not a task. `task_id` is its id, where a valid one can be read."""


def parse_task(data: bytes) -> Task:
    """Parse a task's message. Whatever the bytes are, the only error is InvalidTask.

    A number that a float would round stays a `msgspec.Raw`, which encodes as it was written.
    """
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return _build(_read_object(data))
    except InvalidTask as error:
        error.task_id = _salvage_id(data)
        raise


def check_id(task_id: str) -> str:
    """Check and return an id that a caller names, such as one to cancel."""
    if not _id("the id", split_id(task_id)[1]) or re.search("[\ud800-\udfff]", task_id):
        raise InvalidTask("the id is empty or not UTF-8 text")
    return task_id


def resolve_id(task_id: str, producers: Iterable[str], exists: Callable[[str], object]) -> str:
    """Return the full id for one that was typed without its producer, if only one has used it."""
    if exists(task_id):
        return task_id
    found = [each for producer in producers if exists(each := full_id(producer, task_id))]
    if len(found) > 1:
        raise InvalidInput(f"several producers have used that id; give one of {', '.join(found)}")
    return found[0] if found else task_id


def is_attachment(part: dict[str, Any]) -> bool:
    """Whether a part is a file or data, and not more of the task's text."""
    return "text" not in part or bool(part.get("filename"))


def text_of(task: Task) -> str:
    """Return the text that a task is routed by: its `text`, and then its text parts."""
    if not task.parts:
        return task.text or ""
    texts = [task.text, *(part["text"] for part in task.parts if not is_attachment(part))]
    return "\n".join(filter(None, texts))


def requests_in(text: str, spans: Sequence[tuple[int, int]]) -> list[str]:
    """Cut the text into its requests. Each keeps what stands before and after all of them."""
    before, after = text[: spans[0][0]], text[spans[-1][1] :]
    return [(before + text[start:end] + after).strip() for start, end in spans]


def task_sha256(task: Task, route: str) -> str:
    """Return a digest that tells a repeat of a parsed task from another use of its id.

    The deadline is left out, because a caller who repeats a task computes it afresh.
    """
    content = msgspec.structs.replace(task, id=None, deadline=None)
    return hashlib.sha256(_encode_sorted((route, content))).hexdigest()


_encode_sorted = msgspec.json.Encoder(order="sorted").encode

_TOO_DEEP = f"is nested more than {limits.NESTING} levels deep; flatten it"
_has_escaped_letter = re.compile(rb"\\u00[5-7]").search
_leading_id = re.compile(rb'\s*\{\s*"id"\s*:\s*("(?:[^"\\]|\\.){1,2400}")').match
_written_user_id = re.compile(rb'"user_id"\s{0,9}:\s{0,9}"(?:[^"\\]|\\.){1,2400}"').search
_is_base64 = re.compile(r"[A-Za-z0-9+/_-]*={0,2}").fullmatch

_PART_CONTENTS = ("text", "data", "url", "raw")
_PART_FIELDS = (*_PART_CONTENTS, "mediaType", "filename", "metadata")


def _read_object(data: bytes) -> dict[str, Any]:
    try:
        fields = decode_exactly(data)
    except RecursionError:
        raise InvalidTask(f"the task {_TOO_DEEP}") from None
    except msgspec.ValidationError:
        raise InvalidTask("the task has a number with too many digits; send it as text") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidTask(
            f'the task is not UTF-8 JSON ({error}); send an object such as {{"text": "..."}}'
        ) from None
    if type(fields) is not dict:
        raise _wrong("the task", fields, 'a JSON object such as {"text": "..."}')
    if data.count(b"{") + data.count(b"[") > limits.NESTING:
        _check_nesting(fields)
    if data.count(b":") > len(fields):
        _check_repeats(fields, data)
    return fields


def _check_nesting(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if is_nested_beyond(value, limits.NESTING - 1):
            raise InvalidTask(f"{_quote(name)} {_TOO_DEEP}")


def _check_repeats(fields: dict[str, Any], data: bytes) -> None:
    """Refuse a field that is given twice.

    Decoding keeps only the last, which could drop a limit.
    """
    suspect = any(data.count(_SPELLINGS[name]) > 1 for name in fields if name in _SPELLINGS)
    if not suspect and not _has_escaped_letter(data):
        return
    try:
        pairs = json.loads(data, object_pairs_hook=list, parse_int=str, parse_float=str)
    except RecursionError:  # in a value that a later key replaced
        raise InvalidTask(f"the task {_TOO_DEEP}") from None
    seen = set()
    for name, _ in pairs:
        if name in seen:
            raise InvalidTask(f"{_quote(name)} is given twice; keep one")
        seen.add(name)


def _build(fields: dict[str, Any]) -> Task:
    task = Task()
    for name, value in fields.items():
        check = _CHECKS.get(name)
        if check is None:
            raise _unknown("a task", name, _CHECKS)
        if value or value == 0:  # 0 and false are values; null, "", [] and {} are not
            setattr(task, name, check(name, value))
    if not task.parts and (not task.text or task.text.isspace()):
        raise InvalidTask("text is missing or blank; a task needs text or parts")
    return task


def _string(name: str, value: object) -> str:
    if type(value) is not str:
        raise _wrong(name, value, "a string")
    return value


def _id(name: str, value: object) -> str:
    text = _string(name, value)
    if len(text) > limits.ID_CHARS:
        raise InvalidTask(f"{name} has {len(text)} characters; use at most {limits.ID_CHARS}")
    return text


def _names(name: str, value: object) -> list[str] | None:
    if type(value) is not list:
        raise _wrong(name, value, "a list of strings")
    if len(value) > limits.NAMES_PER_TASK:
        raise InvalidTask(f"{name} has {len(value)} entries; use at most {limits.NAMES_PER_TASK}")
    names = [_string(f"{name}[{index}]", item) for index, item in enumerate(value)]
    return [item for item in names if item] or None


def _context(name: str, value: object) -> object:
    if type(value) is dict and (modes := value.get("preferred_reasoning_modes")):
        _names(f"{name}.preferred_reasoning_modes", modes)
    return value


def _deadline(name: str, value: object) -> datetime:
    example = "an RFC 3339 time such as 2030-01-31T17:00:00Z"
    if type(value) is not str:
        raise _wrong(name, value, example)
    try:
        time = msgspec.convert(value, datetime)
        if time.tzinfo is not None:
            return time.astimezone(UTC)
    except (msgspec.ValidationError, OverflowError):
        raise InvalidTask(f"{name} is {_quote(value)}; use {example}") from None
    raise InvalidTask(f"{name} {_quote(value)} has no time zone; end it with Z or an offset")


def _parts(name: str, value: object) -> list[dict[str, Any]]:
    if type(value) is not list:
        raise _wrong(name, value, 'a list such as [{"data": {...}}]')
    return [_part(f"{name}[{index}]", part) for index, part in enumerate(value)]


def _part(where: str, value: object) -> dict[str, Any]:
    if type(value) is not dict:
        raise _wrong(where, value, "an object with one of text, data, url and raw")
    part = {}
    for name, item in value.items():
        if name not in _PART_FIELDS:
            raise _unknown(f"{where}, an A2A 1.0 part,", name, _PART_FIELDS)
        if item is None:
            continue
        if name == "metadata" and type(item) is not dict:
            raise _wrong(f"{where}.metadata", item, "an object")
        part[name] = item if name in ("data", "metadata") else _string(f"{where}.{name}", item)
    contents = [name for name in _PART_CONTENTS if name in part]
    if len(contents) != 1:
        found = " and ".join(contents) or "no content"
        raise InvalidTask(f"{where} has {found}; give exactly one of text, data, url and raw")
    if "raw" in part and (not _is_base64(part["raw"]) or len(part["raw"].rstrip("=")) % 4 == 1):
        raise InvalidTask(f"{where}.raw is not base64; encode the file's bytes on one line")
    return part


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "id": _id,
    "text": _string,
    "parts": _parts,
    "required_skills": _names,
    "preferred_skills": _names,
    "trust_domain": _string,
    "context": _context,
    "conversation": _string,
    "agent": _string,
    "deadline": _deadline,
    "metadata": lambda name, value: value,
    "user_id": _id,
}
_SPELLINGS = {name: f'"{name}"'.encode() for name in _CHECKS}


class WithId(msgspec.Struct):
    id: str


class _WithConversation(msgspec.Struct):
    conversation: str


def _decoded(data: bytes, kind: type[T]) -> T | None:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind)
    return None


def salvage_conversation(task_id: str, data: bytes) -> str | None:
    """Return the full name of the conversation that a message names, even if it is not a task."""
    if not (named := _decoded(data, _WithConversation)):
        return None
    return named.conversation and full_id(split_id(task_id)[0], named.conversation)


class _WithUser(msgspec.Struct):
    user_id: str | int


def salvage_user_id(data: bytes) -> str | None:
    """Return the user that an invalid message names, also as a number or in broken JSON."""
    found = _decoded(data, _WithUser)
    # In valid JSON, any other "user_id" is part of another field.
    if not (found or _decoded(data, msgspec.Raw)) and (written := _written_user_id(data)):
        found = _decoded(b"{%b}" % written[0], _WithUser)
    return (str(found.user_id) or None) if found else None


def _salvage_id(data: bytes) -> str | None:
    """The id of a message that is not a task. Of broken JSON, only a leading id can be read."""
    leading = _leading_id(data)
    for source in (data, b'{"id":%b}' % leading[1]) if leading else (data,):
        if (found := _decoded(source, WithId)) and len(found.id) <= limits.ID_CHARS:
            return found.id or None
    return None


def _quote(text: str) -> str:
    return json.dumps(text if len(text) <= 60 else text[:60] + "...", ensure_ascii=False)


def _wrong(where: str, value: object, wanted: str) -> InvalidTask:
    kinds = {str: "a string", list: "a list", dict: "an object", bool: "a boolean"}
    kind = "null" if value is None else kinds.get(type(value), "a number")
    return InvalidTask(f"{where} is {kind}; use {wanted}")


def _unknown(owner: str, name: str, known: Collection[str]) -> InvalidTask:
    if name == "route":
        fix = "the subject picks the route: use <namespace>.tasks.<route>, or over HTTP ?route="
    elif nearest := get_close_matches(name[:60].lower(), known, n=1):
        fix = f'did you mean "{nearest[0]}"?'
    else:
        fix = f"its fields are {', '.join(known)}"
    return InvalidTask(f"{owner} has no field {_quote(name)}; {fix}")
