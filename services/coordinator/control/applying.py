"""Answers the verb `apply`: checks a configuration, fetches its cards, and logs the revision."""

import asyncio

import msgspec
from msgspec.structs import replace

from routebook.agents.own_secrets import check_names
from routebook.broker.bus import retry_forever
from routebook.routing.differences import describe
from routebook.routing.revisions import plan, resolve
from routebook.schemas import control, limits
from routebook.schemas.clock import now_ms
from routebook.schemas.errors import InvalidInput
from routebook.schemas.events import (
    AgentWentDown,
)
from routebook.services.coordinator.control.learning import Learning
from routebook.services.coordinator.inputs.admission import AdmissionControl
from routebook.services.coordinator.inputs.card_watcher import CardWatcher
from routebook.services.coordinator.inputs.matchers import Matchers
from routebook.services.coordinator.leader import Leader

_MESSAGE_CHARS = 2_000


class Applier:
    def __init__(
        self,
        leader: Leader,
        cards: CardWatcher,
        matchers: Matchers,
        admission: AdmissionControl,
        learning: Learning,
    ) -> None:
        self._leader, self._cards, self._matchers = leader, cards, matchers
        self._admission, self._learning = admission, learning
        self._applying = asyncio.Lock()

    async def apply(self, request: control.Apply) -> control.Applied:
        state = self._leader.state
        async with self._applying:
            if (apply := resolve(state, request)) is None:
                return control.Applied(state.registry.revision, "applied_before")
            _, settings = plan(state.registry, apply)  # refuses it before any card is fetched
            await asyncio.to_thread(_check_secrets, apply)
            apply = replace(apply, agents=await self._cards.with_cards(apply.agents))
            _check_sizes(apply)
            if settings.storage.replicas != state.registry.settings.storage.replicas:
                await self._admission.set_replicas(settings.storage.replicas)
            async with self._learning.storing(apply.agents):
                before = state.registry
                self._leader.submit(apply)
            changes = describe(before, state.registry)
            revision, problems = state.registry.revision, self._cards.problems
        unread = {a.name: problems[a.name] for a in apply.agents if a.name in problems}
        for name in (name for name, problem in unread.items() if problem.down):
            self._leader.submit(AgentWentDown(now_ms(), name))
        self._matchers.follow(state)
        if settings.storage != before.settings.storage:
            await retry_forever(self._admission.check)
        reasons = {name: str(problem) for name, problem in unread.items()}
        if revision == before.revision:
            return control.Applied(revision, "unchanged", [], reasons)
        return control.Applied(revision, "applied", changes, reasons)


def _check_secrets(apply: control.Apply) -> None:
    for agent in apply.agents:
        check_names(f"agents.{agent.name}", agent.access)
    check_names("matcher", apply.matcher)


def _check_sizes(apply: control.Apply) -> None:
    """Refuse a revision with a part that would not fit in one message of the log."""
    texts = apply.by, apply.message, apply.source or "", apply.file or ""
    if max(map(len, texts)) > _MESSAGE_CHARS:
        raise InvalidInput(f"the author and the message may each have {_MESSAGE_CHARS} characters")
    parts: list[tuple[str, object, int]] = [("the matcher", apply.matcher, limits.SETTINGS_BYTES)]
    parts += [(f"the route {r.name}", r, limits.SETTINGS_BYTES) for r in apply.routes]
    for agent in apply.agents:
        parts += [
            (f"the agent {agent.name}", replace(agent, card=None), limits.SETTINGS_BYTES),
            (f"the card of {agent.name}", agent.card, limits.CARD_BYTES),
            (f"the endpoint of {agent.name}", agent.endpoint, limits.ENDPOINT_BYTES),
        ]
    for what, part, most_bytes in parts:
        if len(msgspec.json.encode(part)) > most_bytes:
            raise InvalidInput(f"{what} would take over {most_bytes // limits.KIB} KiB; trim it")
