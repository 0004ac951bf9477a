"""Probes each agent that is down with a fault, or suspected of one, with a harmless call."""

import asyncio

from routebook.agents.cards import CardFetcher
from routebook.agents.errors import CallError
from routebook.routing.inputs import Probed
from routebook.services.coordinator.leader import Leader

_INTERVAL_S = 0.5
_SPACING_S = 0.05  # for each agent, so that a wide outage is not probed more often in all


async def probe_failing_agents(leader: Leader, fetcher: CardFetcher) -> None:
    state, probing = leader.state, set[str]()

    async def probe(name: str) -> None:
        if agent := state.registry.agents.get(name):
            await leader.committed()
            try:
                error = await fetcher.probe(agent)
                leader.submit(Probed(name, True, bool(error and error.code == "refused")))
            except CallError:
                leader.submit(Probed(name, passed=False))
        probing.discard(name)

    async with asyncio.TaskGroup() as group:
        while True:
            await asyncio.sleep(max(_INTERVAL_S, _SPACING_S * len(state.faults)))
            for name in set(leader.machine.agents_to_probe()) - probing:
                probing.add(name)
                group.create_task(probe(name))
