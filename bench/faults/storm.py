"""Rounds of load. In each, one or two faults strike, and are then undone."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from contextlib import suppress

from bench.faults.agents import ILLNESSES, ROLES
from bench.faults.invariants import check
from bench.faults.load import WITH_HELD
from bench.faults.reviewer import review_forever
from tests.support.waiting import eventually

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
_TOGETHER = 0.3  # the share of rounds with two faults
_SENDING_S = 2.0


class Storm:
    def __init__(self, site, seed=0, freezes_s=FREEZES_S, say=lambda line: None):
        self._site, self._freezes_s, self._say = site, freezes_s, say
        self._random = random.Random(seed)
        self.faults = Counter()
        self.takeovers_s = defaultdict(list)
        self.stalls_s = defaultdict(list)  # until a task that was sent at the fault has its Result
        self.deaths = []  # of processes that nobody struck

    def plan(self, faults, hows=tuple(FAULTS)):
        """Every kind of fault comes up once before any does again."""
        kinds, rounds = [], []
        while len(kinds) < faults:
            deck = [(how, target) for how in hows for target in FAULTS[how]]
            kinds += self._random.sample(deck, len(deck))
        for kind in kinds[:faults]:
            alone = rounds and len(rounds[-1]) == 1
            # One server of three may fail; with two, the cluster only waits.
            if alone and rounds[-1][0][1] != kind[1] and self._random.random() < _TOGETHER:
                rounds[-1].append(kind)
            else:
                rounds.append([kind])
        return rounds

    async def run(self, load, rounds, tasks):
        each = -(-tasks // len(rounds))
        async with asyncio.TaskGroup() as group:
            reviewing = group.create_task(review_forever(load.book))
            for number, faults in enumerate(rounds, 1):
                self._say(f"round {number} of {len(rounds)}: {faults}")
                sending = load.send_mix(each, each / _SENDING_S, WITH_HELD)
                await asyncio.gather(sending, self._round(load, faults))
            with suppress(TimeoutError):  # the check then names the tasks that are stuck
                await load.drained()
            reviewing.cancel()
        found = await check(self._site, load)
        found.require(not self.deaths, "no process dies by itself", self.deaths)
        return found

    async def _round(self, load, faults):
        await asyncio.sleep(self._random.uniform(0.1, 0.5) * _SENDING_S)
        victims = [self._victim(target) for _, target in faults]
        label = " ".join(faults[0]) if len(faults) == 1 else None
        async with asyncio.TaskGroup() as group:
            for (how, target), victim in zip(faults, victims, strict=True):
                self.faults[f"{how} {target}"] += 1
                group.create_task(self._strike(how, victim, label))
            group.create_task(self._probe(load, label))
            watching = asyncio.create_task(self._revive_the_dead(victims))
        watching.cancel()

    def _victim(self, target):
        site, leader = self._site, self._site.leader
        standbys = [each for each in site.coordinators if each is not leader]
        by_target = {"leader": [leader], "standby": standbys}
        return self._random.choice(
            by_target.get(target) or [each for each in site.children if each.kind == target]
        )

    async def _strike(self, how, victim, label):
        if how == "sicken":
            return await self._sicken()
        if how == "step":
            return await self._step_clock(victim)
        deposes = label and victim is self._site.leader
        pause_s = self._random.choice((0, 0.5, 2) if how == "kill" else self._freezes_s)
        struck_at = time.time()
        struck = victim.proxy if how == "partition" else victim
        struck.kill() if how == "kill" else struck.freeze()
        if deposes:
            heir = await eventually(lambda: (now := self._site.leader) is not victim and now, 60)
            self.takeovers_s[how].append(heir.took_office_at() - struck_at)
        await asyncio.sleep(struck_at + pause_s - time.time())
        return await victim.start() if how == "kill" else struck.thaw()

    async def _sicken(self):
        agent = self._random.choice([name for name, role in ROLES.items() if role.manner != "sdk"])
        self._site.set_illness(agent, self._random.choice(ILLNESSES))
        await asyncio.sleep(self._random.choice(self._freezes_s))
        self._site.set_illness(agent, "")

    async def _step_clock(self, victim):
        """Step the wall clock, and step it back. Each step is seen within a second."""
        for offset_s in (self._random.choice(CLOCK_STEPS_S), 0):
            victim.set_clock(offset_s)
            await asyncio.sleep(2)

    async def _probe(self, load, label):
        began = time.monotonic()
        await load.ask("refunds")
        if label:
            self.stalls_s[label].append(time.monotonic() - began)

    async def _revive_the_dead(self, victims):
        while True:
            for child in self._site.children:
                if child.has_ended and child not in victims:
                    self.deaths.append(f"{child.log.stem}: {child.output[-300:]}")
                    self._say(self.deaths[-1])
                    child.launch()
            await asyncio.sleep(0.5)
