"""From a task to what it asks of routing, with none of the user's own text."""

from collections.abc import Iterable

from routebook.routing.registry import Registry
from routebook.schemas.choices import UNKNOWN_NAME, Request
from routebook.schemas.clock import to_ms
from routebook.schemas.messages import Task
from routebook.schemas.tasks import text_of


def request_of(
    task: Task, route: str, registry: Registry, conversation: str | None = None
) -> Request:
    """`conversation` is the digest of the task's conversation."""

    def known(name: str) -> str:
        return name if name in registry.vocabulary else UNKNOWN_NAME

    def all_known(names: Iterable[str] | None) -> tuple[str, ...]:
        return tuple(sorted({known(name.casefold()) for name in names})) if names else ()

    pin = task.agent
    if pin is not None and pin not in registry.agents:
        pin = registry.by_uri.get(pin, UNKNOWN_NAME)
    context = task.context if isinstance(task.context, dict) else {}
    text = text_of(task)
    return Request(
        route,
        all_known(task.required_skills),
        all_known(task.preferred_skills),
        task.trust_domain and known(task.trust_domain),
        all_known(context.get("preferred_reasoning_modes")),
        pin,
        bool(text) and not text.isspace(),
        conversation,
        to_ms(task.deadline) if task.deadline else None,
    )
