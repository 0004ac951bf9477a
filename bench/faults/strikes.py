"""The faults: how each one strikes a site, and how it is undone."""

import asyncio
import math
import random
import time
from dataclasses import dataclass

from bench.faults.agents import ILLNESSES, ROLES, names_in
from bench.faults.site import PATIENCE_S

TARGETS = ("leader", "leader", "standby", "dispatcher", "nats", "nats", "agents")
FAULTS = {
    "kill": TARGETS,
    "freeze": TARGETS,
    "sicken": ("agents",) * 3,
    "partition": ("leader", "standby", "dispatcher", "dispatcher"),
    "step": ("leader", "dispatcher"),  # the wall clock
}
CLOCK_STEPS_S = (15, 7200, -3600)
FREEZES_S = (1, 4, 4, 12)  # short of every limit, past a leader's silence, past a lease


def plan(count, hows=tuple(FAULTS), seed=0):
    """Return pairs of a fault and its target. Every kind comes up once before any does again."""
    deck, shuffle = [(how, target) for how in hows for target in FAULTS[how]], random.Random(seed)
    decks = (shuffle.sample(deck, len(deck)) for _ in range(math.ceil(count / len(deck))))
    return [kind for each in decks for kind in each][:count]


@dataclass(eq=False)
class Strike:
    how: str
    target: str
    victim: object  # a Child, or the name of the agent to sicken
    agents: list  # the agents that it affects
    illness: str = ""
    struck_at: float = 0  # seconds since 1970
    undone_at: float = math.inf
    takeover_s: float | None = None
    stall_s: float | None = None  # until a task that was sent at the fault had its Result

    @property
    def kind(self):
        return f"{self.how} {self.target}" + (f" ({self.illness})" if self.illness else "")

    def overlaps(self, start, end):
        return self.struck_at <= end and start <= self.undone_at


class Striker:
    def __init__(self, site, seed=0, freezes_s=FREEZES_S):
        self._site, self._freezes_s, self._random = site, freezes_s, random.Random(seed)

    def aim(self, how, target, struck):
        """Return a strike at a victim that is not among `struck`, or None if there is none."""
        site = self._site
        if how == "sicken":
            victims = [name for name, role in ROLES.items() if role.manner != "sdk"]
        elif target in ("leader", "standby"):
            leader = site.leader
            victims = [c for c in site.coordinators if (c is leader) == (target == "leader")]
        else:
            victims = [each for each in site.children if each.kind == target]
        free = [each for each in victims if each not in struck]
        # One server of three may fail; with two, the cluster only waits.
        if not free or (target == "nats" and free != victims):
            return None
        victim = self._random.choice(free)
        if how == "sicken":
            return Strike(how, target, victim, [victim], self._random.choice(ILLNESSES))
        domain = victim.log.stem.removeprefix("agents-")
        return Strike(how, target, victim, names_in(domain) if target == "agents" else [])

    async def strike(self, strike):
        """Inject the fault, and return once it has been undone."""
        strike.struck_at = time.time()
        try:
            await getattr(self, f"_{strike.how}")(strike.victim, strike)
        finally:
            strike.undone_at = time.time()

    async def _kill(self, child, _):
        child.kill()
        await asyncio.sleep(self._random.choice((0, 0.5, 2)))
        async with asyncio.timeout(PATIENCE_S):
            while True:  # a service exits if NATS is away at its start; a supervisor tries again
                try:
                    return await child.start()
                except AssertionError:
                    if "cannot reach NATS" not in child.output:
                        raise

    async def _freeze(self, child, _):
        child.freeze()
        await asyncio.sleep(self._random.choice(self._freezes_s))
        child.thaw()

    async def _partition(self, child, strike):
        await self._freeze(child.proxy, strike)

    async def _sicken(self, agent, strike):
        self._site.set_illness(agent, strike.illness)
        await asyncio.sleep(self._random.choice(self._freezes_s))
        self._site.set_illness(agent, "")

    async def _step(self, child, _):
        """Step the wall clock, and step it back. Each step is seen within a second."""
        for offset_s in (self._random.choice(CLOCK_STEPS_S), 0):
            child.set_clock(offset_s)
            await asyncio.sleep(2)
