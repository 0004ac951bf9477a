"""Times JamJet's default strategy for `bench.deciding`. It has no tiebreaker, log or delivery."""

import asyncio
import json
import sys
import time

from jamjet.coordinator.default_strategy import DefaultCoordinatorStrategy


class Registry:
    def __init__(self, agents):
        self.agents = agents

    async def list_agents(self):
        return self.agents


async def microseconds(agents, skill, seconds):
    strategy, began, count = DefaultCoordinatorStrategy(Registry(agents)), time.process_time(), 0
    while (spent_s := time.process_time() - began) < seconds:
        candidates, _ = await strategy.discover("", [skill], [], None, {})
        ranked, _ = await strategy.score("", candidates, {}, {})
        decision = await strategy.decide("", ranked[:10], 0.1, "", {})
        assert decision.selected_uri
        count += 1
    return 1e6 * spent_s / count


if __name__ == "__main__":
    for line in sys.stdin:
        print(asyncio.run(microseconds(**json.loads(line))), flush=True)
