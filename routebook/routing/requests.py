"""Turns a task into a `Request`: what it asks of routing, with none of the user's own text."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from routebook.routing.registry import Registry
from routebook.routing.request_cues import makes_request
from routebook.schemas.choices import UNKNOWN_NAME, Request
from routebook.schemas.clock import to_ms
from routebook.schemas.messages import Task
from routebook.schemas.tasks import is_attachment, text_of


def request_of(
    task: Task, route: str, registry: Registry, conversation: str | None = None
) -> Request:
    """Build the task's request. `conversation` is the digest of the task's conversation."""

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
        _media_types(task.parts, registry) if task.parts else (),
        makes_request=bool(conversation) and makes_request(text),
    )


def _media_types(parts: list[dict[str, Any]], registry: Registry) -> tuple[str, ...]:
    """Each part's media type as a card lists it: whole, or as "image/*", or else unknown."""
    found = set()
    for part in parts:
        if is_attachment(part) and isinstance(written := part.get("mediaType"), str):
            whole = written.partition(";")[0].strip().lower()
            spellings = (whole, whole.partition("/")[0] + "/*")
            found.add(next(filter(registry.input_modes.__contains__, spellings), UNKNOWN_NAME))
    return tuple(sorted(found))


def with_names_of(request: Request, task: Task, registry: Registry) -> Request:
    """Return the request with the task's skills, domain and pin as `registry` knows them."""
    now = request_of(task, request.route, registry)
    return replace(
        request,
        required_skills=now.required_skills,
        preferred_skills=now.preferred_skills,
        trust_domain=now.trust_domain,
        pin=now.pin,
    )


def unknown_names(task: Task, registry: Registry) -> list[str]:
    """Return the names that `request_of` replaces with `UNKNOWN_NAME`, as the task wrote them."""
    context = task.context if isinstance(task.context, dict) else {}
    lists = (task.required_skills, task.preferred_skills, context.get("preferred_reasoning_modes"))
    listed = [name for names in lists for name in names or ()]
    unknown = [name for name in listed if name.casefold() not in registry.vocabulary]
    if task.trust_domain and task.trust_domain not in registry.vocabulary:
        unknown.append(task.trust_domain)
    if task.agent and task.agent not in registry.agents and task.agent not in registry.by_uri:
        unknown.append(task.agent)
    return list(dict.fromkeys(unknown))
