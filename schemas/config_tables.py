"""Reads TOML tables into structs, and writes structs back as tables.

A struct's fields are the only declaration of its keys. A field's type says how its value is
written: as a `Notation` from `config_values`, a `Literal`, a `bool`, a `str`, an `int` with a
`Meta` range, a tuple (a list), a tuple of pairs or a dict (a table of names), or another struct.
A struct may have a method `mistake`, which says what is wrong with its keys taken together.
"""

import json
import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from msgspec import NODEFAULT, Meta, Struct, structs

from routebook.schemas.config_values import INLINE, SECRET_WORD, Key, Notation
from routebook.schemas.errors import InvalidConfig, did_you_mean
from routebook.schemas.limits import MIB, REQUEST_BYTES
from routebook.schemas.subjects import is_plain

MISTAKES_SHOWN = 10

# tomllib's time and memory grow with the square of the number of parts in a dotted key.
_has_deep_key = re.compile(
    r"""(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){100}""",
    re.MULTILINE,
).search

T = TypeVar("T")
Place = tuple[object, ...]  # the keys and list indexes that lead to a value


def load_toml(path: Path, parse: Callable[[dict[str, Any], Path], T]) -> T:
    """Call `parse` with the file's content and folder. Each line of an error names the file."""
    try:
        with path.open("rb") as file:
            data = file.read(REQUEST_BYTES + 1)
        if len(data) > REQUEST_BYTES:
            raise InvalidConfig(f"it is over the limit of {REQUEST_BYTES // MIB} MiB")
        folder = path.absolute().parent
        if ".." in folder.parts:  # the file must mean the same from any working folder
            folder = folder.resolve()
        return parse(_decode(data.decode("utf-8-sig")), folder)
    except OSError as error:
        problem = f"cannot read it: {error.strerror}"
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        problem = "its values are nested too deeply"
    except InvalidConfig as error:
        problem = str(error)
    except ValueError as error:
        problem = f"it is not valid TOML: {error}"
    raise InvalidConfig("\n".join(f"{path}: {line}" for line in problem.split("\n")))


def _decode(text: str) -> dict[str, Any]:
    if _has_deep_key(text):
        raise InvalidConfig("a key has over 100 parts with dots between them")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{error}{_cause_of(str(error), text)}") from None


def _cause_of(error: str, text: str) -> str:
    """Name what pasting or a Windows path has put at the error's place. Secrets are not quoted."""
    if not (place := re.search(r"line (\d+), column (\d+)\)$", error)):
        return ""
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :]
    if found.startswith("```"):
        return "; remove the lines with ```"
    if error.startswith(("Unescaped", "Invalid hex")):
        return "; put a text that has backslashes in single quotes"
    if found.removesuffix("\r").startswith("\r"):
        return "; its lines end in CR alone, so save it with LF or CRLF"
    if not found[:1].isascii():
        name = unicodedata.name(found[0], "character").lower()
        return f"; the {name} there is not ASCII, so retype it or put the text in plain quotes"
    return ""


def read_table(
    kind: type[T],
    written: object,
    folder: Path,
    implied_by_name: Callable[[str], dict[str, str]] = lambda name: {},
) -> T:
    """Build the struct, or raise `InvalidConfig` with a line for each mistake.

    Paths are relative to `folder`. `implied_by_name` gives the fields of a table such as
    `[agents.billing]` that follow from its name.
    """
    reader = _Reader(folder, implied_by_name)
    struct: T = reader.read(kind, written, ())
    if reader.mistakes:
        raise InvalidConfig("\n".join(reader.mistakes[:MISTAKES_SHOWN]))
    return struct


def write_table(struct: Struct) -> dict[str, Any]:
    """Return the struct as a file would have it, without the keys that have their defaults."""
    table: dict[str, Any] = {}
    for field in _fields(type(struct)):
        if (value := getattr(struct, field.name)) != field.default:
            written = _write(field.type, value)
            table |= written if field.is_inline else {field.key: written}
    return table


@cache
def fields_by_key(kind: type[Struct]) -> dict[str, str]:
    """The keys of the struct's table, each with the name of the field that it sets."""
    fields: dict[str, str] = {}
    for field in _fields(kind):
        fields |= (
            fields_by_key(_shape(field.type).base) if field.is_inline else {field.key: field.name}
        )
    return fields


def key_at(*place: object) -> str:
    """Format a place as a dotted key, such as `agents.billing.skills[0]`."""
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step if is_plain(str(step)) else shown(step)}"
        for step in place
    )
    return "".join(steps).removeprefix(".")


def shown(value: object) -> str:
    """Format a value for a message: short, and safe to print."""
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "a table"
    text = json.dumps(value, default=str, ensure_ascii=not str(value).isprintable())
    return text if len(text) <= 80 else f"{text[:77]}..."


class _Field(NamedTuple):
    name: str
    key: str
    type: Any
    default: Any

    @property
    def is_inline(self) -> bool:
        return self.key == INLINE.name


class _Shape(NamedTuple):
    """A type, apart from its annotations and its `| None`."""

    base: Any
    annotations: tuple[object, ...] = ()

    def find(self, kind: type[T]) -> T | None:
        return next((each for each in self.annotations if isinstance(each, kind)), None)


@cache
def _shape(kind: Any, is_table: bool = False) -> _Shape:
    """Unwrap a type. From a union, take the struct if the value is a table, and else the other."""
    if get_origin(kind) is Annotated:
        inner, *annotations = get_args(kind)
        base, more = _shape(inner, is_table)
        return _Shape(base, (*annotations, *more))
    if get_origin(kind) in (Union, UnionType):
        shapes = [_shape(each) for each in get_args(kind) if each is not NoneType]
        return next((each for each in shapes if _is_struct(each.base) == is_table), shapes[0])
    return _Shape(kind)


def _is_struct(kind: object) -> bool:
    return isinstance(kind, type(Struct))


@cache
def _fields(kind: type[Struct]) -> list[_Field]:
    fields = []
    for each in structs.fields(kind):
        key = _shape(each.type).find(Key) or Key(each.name.removesuffix("_ms"))
        default = each.default_factory() if callable(each.default_factory) else each.default
        if key.name is not None:
            fields.append(_Field(each.name, key.name, each.type, default))
    return fields


def _write(kind: Any, value: Any) -> Any:
    if isinstance(value, Struct):
        return write_table(value)
    shape = _shape(kind)
    if notation := shape.find(Notation):
        return notation.write(value)
    if get_origin(shape.base) is tuple:
        item = get_args(shape.base)[0]
        if get_origin(item) is tuple:
            return {name: _write(get_args(item)[1], each) for name, each in value}
        return [_write(item, each) for each in value]
    return value


class _Reader:
    """Converts written values, and collects the mistakes. A value with a mistake reads as None."""

    def __init__(self, folder: Path, implied_by_name: Callable[[str], dict[str, str]]) -> None:
        self._folder = folder
        self._implied_by_name = implied_by_name
        self.mistakes: list[str] = []

    def read(self, kind: Any, value: object, place: Place, name: str | None = None) -> Any:
        try:
            return self._convert(kind, value, place, name)
        except ValueError as fix:
            # A secret is most often pasted where its name belongs, or into an address.
            may_be_secret = re.search("[@?]", str(value)) or any(
                SECRET_WORD.search(str(key)) for key in place[2:]
            )
            problem = "cannot be used" if may_be_secret else f"is {shown(value)}"
            is_quoted = isinstance(value, str) and re.fullmatch(r"true|false|[0-9.]+", value)
            takes_no_text = str(fix).startswith(("use true", "use a number", "use a whole"))
            unquoted = ", without quotes" if is_quoted and takes_no_text else ""
            self._note(place, f"{problem}; {fix}{unquoted}")
            return None

    def _note(self, place: Place, mistake: str) -> None:
        self.mistakes.append(f"{key_at(*place)} {mistake}".lstrip())

    def _convert(self, kind: Any, value: Any, place: Place, name: str | None = None) -> Any:
        shape = _shape(kind, isinstance(value, Mapping))
        if notation := shape.find(Notation):
            folder = [self._folder] if notation.needs_folder else []
            return notation.read(value, *folder)
        origin, arguments = get_origin(shape.base), get_args(shape.base)
        if _is_struct(shape.base):
            if not isinstance(value, Mapping):
                raise ValueError(_table_advice(place[:1] if name else ()))
            implied = self._implied_by_name(name) if name else {}
            return self._struct(shape.base, value, place, implied)
        if origin is dict:
            return self._named(*arguments, value=value, place=place, meta=shape.find(Meta))
        if origin is tuple and get_origin(arguments[0]) is tuple:
            pairs = self._named(*get_args(arguments[0]), value=value, place=place, meta=None)
            return tuple(sorted(pairs.items()))
        if origin is tuple:
            if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
                raise ValueError('use a list, such as ["one", "two"]')
            return tuple(self.read(arguments[0], v, (*place, i)) for i, v in enumerate(value))
        return _scalar(shape, value)

    def _named(self, *kinds: Any, value: object, place: Place, meta: Meta | None) -> dict[str, Any]:
        """Read a table whose keys are names that the user chooses."""
        name_kind, value_kind = kinds
        if not isinstance(value, Mapping):
            raise ValueError(_table_advice(place if len(place) == 1 else ()))
        if meta and meta.max_length and len(value) > meta.max_length:
            self._note(place, f"has more than the limit of {meta.max_length:,} entries")
            return {}
        entries = {}
        for key, entry in value.items():
            try:
                name = self._convert(name_kind, key, place)
            except ValueError as fix:
                self._note((*place, key), f"is not a usable name; {fix}")
            else:
                entries[name] = self.read(value_kind, entry, (*place, key), name)
        return entries

    def _struct(
        self, kind: Any, table: Mapping[str, Any], place: Place, implied: dict[str, Any]
    ) -> Any:
        keys = fields_by_key(kind)
        for key in table:
            if key not in keys:
                fix = did_you_mean(str(key).lower(), keys) or f"use {', '.join(keys)}"
                self._note((*place, key), f"is not a known key; {fix}")
                return None
        earlier = len(self.mistakes)
        values = {name: value for name, value in implied.items() if name in kind.__struct_fields__}
        for field in _fields(kind):
            read = partial(self.read, field.type)
            if field.is_inline:
                own = fields_by_key(_shape(field.type).base)
                values[field.name] = read({key: table[key] for key in table if key in own}, place)
            elif table.get(field.key) is not None:
                values[field.name] = read(table[field.key], (*place, field.key))
            elif field.default is NODEFAULT and field.name not in values:
                self._note((*place, field.key), f'is missing; add {field.key} = "..."')
        if len(self.mistakes) > earlier:
            return None
        struct = kind(**values)
        if hasattr(struct, "mistake") and (mistake := struct.mistake()):
            self._note(place, mistake)
        return struct


def _table_advice(section: Place) -> str:
    if not section:
        return "use a table, such as { key = ... }"
    example = ' with url = "..."' if section[0] == "agents" else ""
    return f"write a table for each, such as [{section[0]}.my-name]{example}"


def _scalar(shape: _Shape, value: Any) -> Any:
    if get_origin(shape.base) is Literal:
        *others, last = words = get_args(shape.base)
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(f"use {', '.join(others)} or {last}" if others else f"use {last}")
        return word
    if shape.base is int:
        bounds: Any = shape.find(Meta)
        if type(value) is not int or not bounds.ge <= value <= bounds.le:
            raise ValueError(f"use a whole number from {bounds.ge} to {bounds.le:,}")
    elif not isinstance(value, shape.base):
        raise ValueError({str: "use text in quotes", bool: "use true or false"}[shape.base])
    return value
