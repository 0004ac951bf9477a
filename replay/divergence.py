"""Names each field in which a logged decision differs from its recomputation."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from routebook.replay.wording import fraction
from routebook.routing.decide import NeedsAdvice, NeedsMatch, NeedsVerdict, decide
from routebook.routing.state import OpenTask, State
from routebook.schemas.choices import Choice, Scores
from routebook.schemas.events import Decided

_OBSERVATIONS = {NeedsMatch: "match", NeedsVerdict: "verdict", NeedsAdvice: "advice"}
_DETAILED = ("scores", "confidence", "rejected", "rejected_counts")  # each has its own comparison

# What `decide` and the fold can raise on an altered event, which no coordinator would have logged.
ALTERED_EVENT_ERRORS = (ArithmeticError, LookupError, ValueError, TypeError, StopIteration)


class Difference(Struct, frozen=True):
    field: str  # as the public Decision names it
    logged: Any
    recomputed: Any

    def __str__(self) -> str:
        logged, recomputed = ("none" if v is None else v for v in (self.logged, self.recomputed))
        return f"{self.field}: logged {logged}, recomputed {recomputed}"


def differences(state: State, event: Decided) -> list[Difference]:
    """Decide again, and return the fields that differ. `state` is the one before the event."""
    task = state.tasks.get(event.task)
    if task is None:
        return [Difference("task_id", event.task, "no open task has this id")]
    logged = event.revision, event.route, event.attempt, event.number
    due = state.registry.revision, task.request.route, task.attempt + 1, state.decisions + 1
    found: list[Difference] = []
    if logged != due:
        found += _unequal(("revision", "route", "attempt", "number"), logged, due)
    if event.parent != task.parent:
        found.append(Difference("parent", event.parent, task.parent))
    if task.agent is not None or task.closed or task.split:
        found.append(Difference("attempt", event.attempt, _why_not_due(task)))
    elif task.hold and not event.observed.review:
        found.append(Difference("observed.review", None, "needed"))
    elif event.observed.review and not task.hold:
        found.append(Difference("method", "review", "none is due: the task is not held"))
    try:
        choice = decide(state, event.task, task.request, event.observed, task.declined)
    except ALTERED_EVENT_ERRORS as error:
        return [*found, Difference("choice", event.choice.agent, f"impossible ({error!r})")]
    if choice == event.choice:
        return found
    if isinstance(choice, Choice):
        return [*found, *_in_choice(event.choice, choice)]
    return [*found, Difference(f"observed.{_OBSERVATIONS[type(choice)]}", None, "needed")]


def _why_not_due(task: OpenTask) -> str:
    if task.split:
        return "none is due: the task has been split"
    return "none is due: the task " + ("has ended" if task.closed else f"is with {task.agent}")


def _unequal(
    fields: tuple[str, ...], logged: tuple[Any, ...], recomputed: tuple[Any, ...]
) -> Iterator[Difference]:
    for field, old, new in zip(fields, logged, recomputed, strict=True):
        if old != new:
            yield Difference(field, old, new)


def _in_choice(logged: Choice, recomputed: Choice) -> Iterator[Difference]:
    for field in Choice.__struct_fields__:
        old, new = getattr(logged, field), getattr(recomputed, field)
        if old != new and field not in _DETAILED:
            yield Difference("selected_agent" if field == "agent" else field, old, new)
    names = [[scores.agent for scores in choice.scores] for choice in (logged, recomputed)]
    if names[0] != names[1]:
        yield Difference("scores", *names)
    by_agent = {scores.agent: scores for scores in recomputed.scores}
    for scores in logged.scores:
        for field in Scores.__struct_fields__[1:] if scores.agent in by_agent else ():
            if (old := getattr(scores, field)) != (new := getattr(by_agent[scores.agent], field)):
                yield Difference(f"scores.{scores.agent}.{field}", fraction(old), fraction(new))
    if logged.confidence != recomputed.confidence:
        yield Difference("confidence", fraction(logged.confidence), fraction(recomputed.confidence))
    for field in ("rejected", "rejected_counts"):
        old, new = getattr(logged, field), getattr(recomputed, field)
        if old != new:
            was, now = dict(old), dict(new)
            keys = [key for key in was | now if was.get(key) != now.get(key)]
            yield from (Difference(f"{field}.{key}", was.get(key), now.get(key)) for key in keys)
            if not keys:
                yield Difference(field, [key for key, _ in old], [key for key, _ in new])
