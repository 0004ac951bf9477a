"""How two revisions differ, for `apply`, `history` and the console."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from routebook.routing.registry import Registry
from routebook.schemas.agents import Access, Agent, Skill
from routebook.schemas.rules import ONE, Route, scaled_fields

Action = Literal["added", "changed", "removed"]
Kind = Literal["agent", "route", "settings"]


class Edit(Struct, frozen=True):
    field: str
    before: Any
    after: Any


class RevisionChange(Struct, frozen=True):
    action: Action
    kind: Kind
    name: str
    edits: list[Edit]  # for something added: its values that are not the defaults


def differences(before: Registry, after: Registry) -> list[RevisionChange]:
    return [
        RevisionChange(action, kind, name, _edits(old, new))
        for action, kind, name, old, new in _compare(before, after)
    ]


def describe(before: Registry, after: Registry) -> list[str]:
    """Return a short line for each difference, such as "added agent billing"."""
    return [
        f"{action} {name}" if kind == "settings" else f"{action} {kind} {name}"
        for action, kind, name, _, _ in _compare(before, after)
    ]


def _compare(before: Registry, after: Registry) -> Iterator[tuple[Action, Kind, str, Any, Any]]:
    groups: list[tuple[Kind, Mapping[str, object], Mapping[str, object]]] = [
        ("agent", _as_logged(before), _as_logged(after)),
        ("route", before.routes, after.routes),
        ("settings", asdict(before.settings), asdict(after.settings)),
    ]
    for kind, old_items, new_items in groups:
        for name, new in new_items.items():
            if (old := old_items.get(name)) is not new and old != new:
                yield "changed" if old else "added", kind, name, old, new
        yield from (
            ("removed", kind, name, old_items[name], None)
            for name in old_items
            if name not in new_items
        )


def _as_logged(registry: Registry) -> dict[str, Agent]:
    return {name: agent.without_text() for name, agent in registry.agents.items()}


def _edits(before: Struct | None, after: Any) -> list[Edit]:
    if after is None:
        return []
    if before is None:
        is_route = isinstance(after, Route)
        blank = Route(after.name) if is_route else Agent(name=after.name, uri=after.uri, url="")
        return [Edit(edit.field, None, edit.after) for edit in _edits(blank, after)]
    old, new = dict(_leaves(before)), dict(_leaves(after))
    return [
        Edit(key, old.get(key), new.get(key)) for key in new | old if old.get(key) != new.get(key)
    ]


def _leaves(struct: Struct, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is set, under a dotted name and in the units of `routebook.toml`."""
    for field, value in asdict(struct).items():
        if isinstance(value, Struct):
            yield from _leaves(value, prefix if isinstance(value, Access) else f"{prefix}{field}.")
        elif isinstance(value, tuple) and value and isinstance(value[0], Struct):
            for number, item in enumerate(value, 1):
                name = item.id if isinstance(item, Skill) else number
                yield from _leaves(item, f"{prefix}{field}.{name}.")
        elif value is not None and field in scaled_fields(type(struct)):
            yield prefix + field, value / ONE
        elif value not in (None, "", ()):
            yield prefix + field, value
