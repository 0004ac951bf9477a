"""Fetches agents' cards: when they are applied, while an agent is down, and from time to time."""

import asyncio
import time
from dataclasses import dataclass

from msgspec.structs import replace

from routebook.agents.cards import CardFetcher
from routebook.agents.errors import CardProblem
from routebook.schemas.agents import Agent, Card
from routebook.schemas.clock import now_ms
from routebook.schemas.control import Apply
from routebook.schemas.events import AgentCameUp, AgentWentDown
from routebook.services.coordinator.leader import Leader

_POLL_S = 0.2
_RETRY_S = 2.0  # for an agent that is down, or has no card
_REFRESH_S = 15.0  # at first; it doubles while the card stays the same
_LONGEST_REFRESH_S = 300.0
_LONGEST_MAX_AGE_S = 3600.0
_SPACING_S = 0.1  # for each agent, so that a large registry is not asked more often in all
_LONGEST_HOLD_S = 24 * 3600.0
_SETTLED_S = 3600.0


@dataclass
class Schedule:
    """When to fetch one agent's card, and when a change may become a revision. Times are monotonic.

    A revision is permanent and rebuilds the matcher. So each one doubles the hold before the next,
    until the card has stayed the same for an hour after a hold.
    """

    fetched_at: float
    refresh_s: float = 0.0
    hold_s: float = 0.0
    held_until: float = 0.0
    outage: tuple[int | None, float] = (None, 0.0)  # its start as logged, and as first seen here

    def unchanged(self, now: float) -> None:
        self.refresh_s = min(2 * max(self.refresh_s, _REFRESH_S), _LONGEST_REFRESH_S)
        if now > self.held_until + _SETTLED_S:
            self.hold_s = 0.0

    def revised(self, now: float) -> None:
        self.refresh_s = 0.0
        self.hold_s = min(max(2 * self.hold_s, _REFRESH_S), _LONGEST_HOLD_S)
        self.held_until = now + self.hold_s

    def outage_s(self, logged_start: int | None, now: float) -> float:
        if logged_start != self.outage[0]:
            self.outage = logged_start, now
        return now - self.outage[1]


class CardWatcher:
    def __init__(self, leader: Leader, fetcher: CardFetcher) -> None:
        self._leader, self._state, self._fetcher = leader, leader.state, fetcher
        self.problems: dict[str, CardProblem] = {}
        self._schedules: dict[str, Schedule] = {}
        self._checking: set[str] = set()
        self._new_cards: dict[str, tuple[Agent, Card]] = {}

    async def with_cards(self, agents: tuple[Agent, ...]) -> tuple[Agent, ...]:
        """Fetch the cards of agents that are being applied, and start their schedules afresh."""
        loaded, problems = await self._fetcher.load(agents, self._state.registry.agents)
        for agent in agents:
            self.problems.pop(agent.name, None)
            self._schedules[agent.name] = Schedule(time.monotonic())
        self.problems |= problems
        return loaded

    async def run(self) -> None:
        next_sweep = 0.0
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(_POLL_S)
                self._revise_cards()
                now, agents = time.monotonic(), self._state.registry.agents
                if sweep := self._state.registry.has_unread_card or now > next_sweep:
                    next_sweep = now + _RETRY_S
                for name in agents if sweep else self._state.down:
                    if name not in self._checking and self._is_due(agents[name], now):
                        self._checking.add(name)
                        group.create_task(self._check(agents[name]))

    def _is_due(self, agent: Agent, now: float) -> bool:
        state, name = self._state, agent.name
        schedule = self._schedules.get(name) or self._schedules.setdefault(name, Schedule(now))
        waited_s = now - schedule.fetched_at
        if name in state.down:
            # Soon after a short outage, and less often as it goes on.
            outage_s = schedule.outage_s(state.failing_since.get(name, state.down[name]), now)
            return waited_s >= min(outage_s / 4, max(_RETRY_S, len(state.down) * _SPACING_S))
        if agent.card is None:
            return waited_s >= _RETRY_S
        max_age_s = min(self._fetcher.max_age_s(name), _LONGEST_MAX_AGE_S)
        spaced_s = len(state.registry.agents) * _SPACING_S
        refresh_s = max(_REFRESH_S, schedule.refresh_s, max_age_s, spaced_s)
        return agent.card_file is None and waited_s >= refresh_s

    async def _check(self, agent: Agent) -> None:
        name = agent.name
        await self._leader.committed()  # the agent's registration
        is_up = await (self._fetcher.answers(agent) if agent.card_file else self._refresh(agent))
        self._schedules[name].fetched_at = time.monotonic()
        self._checking.discard(name)
        if self._state.registry.agents.get(name) == agent:
            if is_up and name in self._state.down:
                self._revise_cards()  # first, so that nothing is sent by a card that has changed
            self._leader.submit((AgentCameUp if is_up else AgentWentDown)(now_ms(), name))

    async def _refresh(self, agent: Agent) -> bool:
        """Fetch an agent's card, and queue it if it has changed. Return whether the agent is up."""
        schedule, now = self._schedules[agent.name], time.monotonic()
        try:
            card = await self._fetcher.fetch(agent)
            if card == agent.card:
                schedule.unchanged(now)
            elif await self._is_worth_a_revision(agent, card, now >= schedule.held_until):
                self._new_cards[agent.name] = agent, card
                schedule.revised(now)
        except CardProblem as problem:
            self.problems[agent.name] = problem
            schedule.refresh_s = 0.0
            return not problem.down
        self.problems.pop(agent.name, None)
        return True

    async def _is_worth_a_revision(self, agent: Agent, card: Card, hold_is_over: bool) -> bool:
        """Whether a second fetch confirms the change. A timestamp or a counter does not count."""
        if agent.card is None:
            return True
        restarted_elsewhere = (
            agent.name in self._state.down and card.interfaces != agent.card.interfaces
        )
        if not (hold_is_over or restarted_elsewhere):
            return False
        again = await self._fetcher.fetch(agent)
        return again == card or _outline(again) == _outline(card) != _outline(agent.card)

    def _revise_cards(self) -> None:
        found, self._new_cards = self._new_cards.values(), {}
        known = self._state.registry.agents
        if agents := [replace(a, card=card) for a, card in found if known.get(a.name) == a]:
            self._leader.submit(Apply(tuple(agents), by="routebook", message="a card has changed"))


def _outline(card: Card) -> tuple[Card, set[str]]:
    """Return a card without its prose: how to call the agent, and which skills it has."""
    return replace(card, name="", description="", skills=()), {skill.id for skill in card.skills}
