"""Probes each agent whose circuit breaker is open, with a call that runs no task."""

import asyncio

from routebook.agents.cards import CardFetcher
from routebook.routing.inputs import Probed
from routebook.services.coordinator.leader import Leader

_INTERVAL_S = 0.5
_SPACING_S = 0.05  # for each agent, so that a wide outage is not probed more often in all


async def probe_failing_agents(leader: Leader, fetcher: CardFetcher) -> None:
    state, probing = leader.state, set[str]()

    async def probe(name: str) -> None:
        if agent := state.registry.agents.get(name):
            await leader.committed()
            problem = await fetcher.probe(agent)
            leader.submit(Probed(name, passed=problem is None))
        probing.discard(name)

    async with asyncio.TaskGroup() as group:
        while True:
            await asyncio.sleep(max(_INTERVAL_S, _SPACING_S * len(state.faults)))
            for name in state.faults.keys() - probing:
                probing.add(name)
                group.create_task(probe(name))
