"""Who changed the rules, when and why: each revision as a difference."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from routebook.replay.sources import Source
from routebook.replay.walk import Problem, Progress, Walk
from routebook.replay.wording import fraction, moment
from routebook.routing.registry import Registry
from routebook.schemas.agents import Access, Agent, Skill
from routebook.schemas.events import Revised
from routebook.schemas.rules import Route, Settings, scaled_fields

SELF_DECLARED = "The author is self-declared: Routebook records the name, and does not check it."


class Edit(Struct, frozen=True):
    field: str
    before: Any
    after: Any


class Change(Struct, frozen=True):
    action: Literal["added", "changed", "removed"]
    kind: Literal["agent", "route", "settings"]
    name: str
    edits: list[Edit]  # of what was added: where it departs from the defaults


class Revision(Struct, frozen=True):
    revision: int
    time: datetime
    position: int
    by: str
    message: str
    decisions_before: int
    changes: list[Change]


class History(Struct, frozen=True):
    ok: bool
    revisions: list[Revision]
    problems: list[Problem]
    caveats: list[str]


async def history(source: Source, progress: Progress | None = None) -> History:
    walk = await Walk.begin(source)
    revisions = []

    def revised(event: Revised) -> None:
        state = walk.state
        changes = changes_between(
            state.registry, state.registry.revised(state.staged, event.settings)
        )
        when = event.revision, moment(event.at), walk.position
        revisions.append(Revision(*when, event.by, event.message, state.decisions, changes))

    await walk.run({Revised: revised}, progress=progress)
    return History(not walk.problems, revisions, walk.problems, [SELF_DECLARED])


def changes_between(before: Registry, after: Registry) -> list[Change]:
    changes = [
        *_among("agent", before.agents, after.agents),
        *_among("route", before.routes, after.routes),
    ]
    for section in Settings.__struct_fields__:
        if edits := _edits(getattr(before.settings, section), getattr(after.settings, section)):
            changes.append(Change("changed", "settings", section, edits))
    return changes


def _among(
    kind: Literal["agent", "route"], before: dict[str, Any], after: dict[str, Any]
) -> Iterator[Change]:
    for name, new in after.items():
        if name not in before:
            blank = Route(name) if kind == "route" else Agent(name=name, uri=new.uri, url="")
            edits = [Edit(edit.field, None, edit.after) for edit in _edits(blank, new)]
            yield Change("added", kind, name, edits)
        elif new is not before[name] and new != before[name]:
            yield Change("changed", kind, name, _edits(before[name], new))
    yield from (Change("removed", kind, name, []) for name in before if name not in after)


def _edits(before: Struct, after: Struct) -> list[Edit]:
    old, new = dict(_leaves(before)), dict(_leaves(after))
    return [
        Edit(key, old.get(key), new.get(key)) for key in new | old if old.get(key) != new.get(key)
    ]


def _leaves(struct: Struct, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under a dotted name, in the units of `routebook.toml`. Empty ones are left out."""
    for field, value in asdict(struct).items():
        if isinstance(value, Struct):
            yield from _leaves(value, prefix if isinstance(value, Access) else f"{prefix}{field}.")
        elif isinstance(value, tuple) and value and isinstance(value[0], Struct):
            for number, item in enumerate(value, 1):
                name = item.id if isinstance(item, Skill) else number
                yield from _leaves(item, f"{prefix}{field}.{name}.")
        elif field in scaled_fields(type(struct)):
            yield prefix + field, fraction(value)
        elif value not in (None, "", ()):
            yield prefix + field, value
