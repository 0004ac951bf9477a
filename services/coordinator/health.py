"""Fetches agents' cards: when they are applied, while an agent is down, and now and then."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from routebook.agents.card_shapes import CardProblem
from routebook.agents.cards import CardFetcher
from routebook.schemas.agents import Agent, Card
from routebook.schemas.clock import now_ms
from routebook.schemas.control import Apply
from routebook.schemas.events import AgentCameUp, AgentWentDown
from routebook.services.coordinator.log_writer import LogWriter

_FETCHES_AT_ONCE = 32
_APPLY_TIMEOUT_S = 30
_POLL_S = 0.2
_REFRESH_MS = 15_000
_PROBE_MS = 2_000
_SPACING_MS = 100  # for each agent, so that a large registry is not asked more often in all


class Health:
    def __init__(self, log: LogWriter, fetcher: CardFetcher) -> None:
        self._log, self._state, self._fetcher = log, log.state, fetcher
        self.problems: dict[str, CardProblem] = {}
        self._slots = asyncio.Semaphore(_FETCHES_AT_ONCE)
        self._checked_at: dict[str, int] = {}
        self._checking: set[str] = set()
        self._new_cards: dict[str, tuple[Agent, Card]] = {}

    async def with_cards(self, agents: tuple[Agent, ...]) -> tuple[Agent, ...]:
        """An agent that cannot be reached keeps the card that it last showed at that address."""
        cards: dict[str, Card | None] = {}

        async def fetch(agent: Agent) -> None:
            cards[agent.name] = await self._fetch(agent)

        with suppress(TimeoutError):
            async with asyncio.timeout(_APPLY_TIMEOUT_S), asyncio.TaskGroup() as group:
                for agent in agents:
                    if agent.card is None:
                        group.create_task(fetch(agent))
        known = self._state.registry.agents

        def card_of(agent: Agent) -> Card | None:
            old = known.get(agent.name)
            kept = old.card if old and old.url == agent.url else None
            return agent.card or cards.get(agent.name) or kept

        return tuple(replace(agent, card=card_of(agent)) for agent in agents)

    async def run(self) -> None:
        swept_at = 0
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(_POLL_S)
                self._revise_cards()
                now, agents = now_ms(), self._state.registry.agents
                sweep = self._state.registry.has_unread_card or now - swept_at > _PROBE_MS
                swept_at = now if sweep else swept_at
                for name in agents if sweep else self._state.down:
                    if name not in self._checking and self._is_due(agents[name], now):
                        self._checking.add(name)
                        group.create_task(self._check(agents[name]))

    def _is_due(self, agent: Agent, now: int) -> bool:
        state = self._state
        waited_ms = now - self._checked_at.setdefault(agent.name, now)
        if agent.name in state.down:
            # Soon after a blip, and less often as the outage goes on.
            outage_ms = now - state.failing_since.get(agent.name, now)
            return waited_ms >= min(outage_ms // 4, max(_PROBE_MS, len(state.down) * _SPACING_MS))
        if agent.card is None:
            return waited_ms >= _PROBE_MS
        refresh_ms = max(_REFRESH_MS, len(state.registry.agents) * _SPACING_MS)
        return agent.card_file is None and waited_ms >= refresh_ms

    async def _check(self, agent: Agent) -> None:
        name = agent.name
        if agent.card_file:
            async with self._slots:
                is_up = await self._fetcher.answers(agent.url, agent.access)
            self._checked_at[name] = now_ms()
        elif card := await self._fetch(agent):
            is_up = True
            if card != agent.card:
                self._new_cards[name] = agent, card
        else:
            is_up = name not in self.problems or not self.problems[name].down
        self._checking.discard(name)
        if self._state.registry.agents.get(name) == agent:
            if is_up and name in self._state.down:
                self._revise_cards()  # first, so that nothing is sent by a card that has changed
            self._log.submit((AgentCameUp if is_up else AgentWentDown)(now_ms(), name))

    async def _fetch(self, agent: Agent) -> Card | None:
        try:
            async with self._slots:
                card = await self._fetcher.fetch(agent.url, agent.access)
        except CardProblem as problem:
            self.problems[agent.name] = problem
            return None
        finally:
            self._checked_at[agent.name] = now_ms()
        self.problems.pop(agent.name, None)
        return card

    def _revise_cards(self) -> None:
        found, self._new_cards = self._new_cards.values(), {}
        known = self._state.registry.agents
        if agents := [replace(a, card=card) for a, card in found if known.get(a.name) == a]:
            self._log.submit(Apply(tuple(agents), by="routebook", message="a card has changed"))
