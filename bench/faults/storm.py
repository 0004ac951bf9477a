"""A steady load with faults spread over it, while review, learning and archiving go on."""

import asyncio
import gc
import math
import random
import time
from collections import defaultdict
from contextlib import aclosing, suppress
from dataclasses import dataclass

import routebook
from bench.faults.archiver import Archiver
from bench.faults.invariants import Findings, check, judge_examples
from bench.faults.load import WITH_HELD
from bench.faults.reviewer import review_forever
from bench.faults.site import PATIENCE_S
from bench.faults.strikes import FREEZES_S, Striker
from bench.faults.teacher import Teacher

_MOST_WAITING = 5_000  # tasks; the load pauses above this, so a slow machine only takes longer
_LOOK_AHEAD = 5  # a fault whose victim is already struck lets this many later ones go first
_POLL_S = 0.1
_PROGRESS_S = 30


@dataclass(frozen=True)
class Plan:
    faults: list  # pairs of a fault and its target
    tasks: int  # at least; the load goes on until the last fault is undone
    per_s: float
    at_once: int = 3  # faults
    archives: int = 2
    archive_age_s: int = 10
    lessons: int = 5
    freezes_s: tuple = FREEZES_S
    seed: int = 0


class Storm:
    def __init__(self, site, load, plan, say=lambda line: None):
        self._site, self.load, self._plan, self._say = site, load, plan, say
        self._random = random.Random(plan.seed)
        self._striker = Striker(site, plan.seed, plan.freezes_s)
        self.archiver = Archiver(site, load, plan.seed, plan.archive_age_s)
        self.teacher = Teacher(load)
        self.strikes = []
        self.load_s = 0
        self._struck = set()  # the victims of the faults that are not undone yet
        self._mishaps = defaultdict(list)  # invariant: examples
        self._open_tasks = 0
        self._ended = 0  # how many of the tasks are known to have ended
        self._count_before = load.count
        self._is_ending = False

    def end_early(self):
        """Start no more tasks or faults. The check follows as usual."""
        self._is_ending = True

    async def run(self):
        began, plan, found = time.monotonic(), self._plan, Findings()
        async with asyncio.TaskGroup() as background:
            jobs = [self._review(), self._watch_backlog(), self._revive(), self._show_progress()]
            watching = [background.create_task(job) for job in jobs]
            archiving = background.create_task(
                self._spread(plan.archives, self.archiver.archive, "archiving finishes")
            )
            async with asyncio.TaskGroup() as group:
                striking = group.create_task(self._strike_all(group))
                group.create_task(self._send_all(group, striking))
                group.create_task(self._spread(plan.lessons, self.teacher.teach, "learning works"))
            self.load_s = time.monotonic() - began
            self._say(f"{self._progress()}; waiting for the last tasks")
            await asyncio.wait([archiving], timeout=0 if self._is_ending else PATIENCE_S)
            archiving.cancel()
            await self._noting("NATS takes a task", self.archiver.resend())
            await self._drain()
            for task in watching:
                task.cancel()
        self._say("checking")
        gc.disable()  # the check makes millions of lists, and no cycles
        found = await self._noting("the check finishes", check(self._site, self.load)) or found
        gc.enable()
        if (sources := await self._noting("learning works", self.teacher.sources())) is not None:
            judge_examples(found, self.teacher.expected, sources)
        if plan.archives and not self._is_ending:
            found.require(found.archived, "archiving finishes", "no Result has been archived")
        found.broken |= self._mishaps
        return found

    @property
    def _sent(self):
        return self.load.count - self._count_before

    async def _noting(self, invariant, job):
        """Await the job. If it fails, record that as a finding, so that the run goes on."""
        try:
            return await job
        except Exception as error:
            self._note(invariant, repr(error))

    def _note(self, invariant, example):
        self._mishaps[invariant].append(f"{time.strftime('%X')} {example}")
        if len(self._mishaps[invariant]) <= 10:
            self._say(f"BROKEN: {invariant}: {example}")

    async def _reaches(self, share):
        """Wait until this share of the tasks has been sent. Return False at an early end."""
        while self._sent < share * self._plan.tasks and not self._is_ending:
            await asyncio.sleep(_POLL_S)
        return not self._is_ending

    async def _spread(self, times, job, invariant):
        for number in range(1, times + 1):
            if await self._reaches(number / (times + 1)):
                await self._noting(invariant, job())

    async def _send_all(self, group, striking):
        load, plan, most_waiting = self.load, self._plan, _MOST_WAITING
        async with aclosing(load.paced(plan.per_s, WITH_HELD)) as sends:
            while not self._is_ending and (self._sent < plan.tasks or not striking.done()):
                paused_at = time.monotonic()
                while self._sent - self._ended > most_waiting and not self._is_ending:
                    await asyncio.sleep(_POLL_S)
                    if time.monotonic() > paused_at + PATIENCE_S:
                        self._note("a backlog shrinks", self._progress())
                        most_waiting *= 2
                group.create_task(self._send(await anext(sends)))

    async def _send(self, arguments):
        try:
            await self.load.send(*arguments)
        except routebook.RoutebookError as error:
            self._note("NATS takes a task", repr(error))

    async def _strike_all(self, group):
        pending, total, striking = list(self._plan.faults), len(self._plan.faults), []
        for number in range(total):
            await self._reaches((number + self._random.random()) / total)
            while not self._is_ending and not (strike := self._aim(pending)):
                await asyncio.sleep(_POLL_S)
            if self._is_ending:
                break
            self._struck.add(strike.victim)
            self.strikes.append(strike)
            striking.append(group.create_task(self._strike(strike, group)))
        await asyncio.gather(*striking)

    def _aim(self, pending):
        for kind in pending[:_LOOK_AHEAD] if len(self._struck) < self._plan.at_once else ():
            if strike := self._striker.aim(*kind, self._struck):
                pending.remove(kind)
                return strike
        return None

    async def _strike(self, strike, group):
        with (self._site.folder / "faults.log").open("a") as file:
            victim = strike.victim if strike.illness else strike.victim.log.stem
            print(time.strftime("%X"), strike.kind, victim, file=file)
        group.create_task(self._noting("a task sent at a fault ends", self._time(strike)))
        await self._noting("a process starts again", self._striker.strike(strike))
        self._struck.discard(strike.victim)

    async def _time(self, strike):
        led_from = self._site.leader.led_from()
        await self.load.ask("refunds")
        strike.stall_s = time.time() - strike.struck_at
        if strike.target == "leader" and (heir := self._site.leader).led_from() > led_from:
            strike.takeover_s = heir.took_office_at() - strike.struck_at

    async def _drain(self):
        """Wait for as long as the backlog shrinks. The check names the tasks that are stuck."""
        before = math.inf
        while self._open_tasks < before:
            before = self._open_tasks
            with suppress(TimeoutError):
                await self.load.drained()
                return

    async def _review(self):
        while True:
            await self._noting("a review is taken", review_forever(self.load.book))

    async def _watch_backlog(self):
        while True:
            with suppress(routebook.RoutebookError):
                stored = self._sent - len(self.load.unconfirmed)
                status = await self.load.book.status()
                self._open_tasks = status.open_tasks + status.unread_tasks
                self._ended = stored - self._open_tasks
            await asyncio.sleep(1)

    async def _revive(self):
        while True:
            for child in self._site.children:
                if child not in self._struck and child.has_ended:
                    last_words = f"{child.log.stem}: {child.output[-300:]}"
                    self._note("no process dies by itself", last_words)
                    child.launch()
            await asyncio.sleep(0.5)

    async def _show_progress(self):
        while True:
            await asyncio.sleep(_PROGRESS_S)
            self._say(self._progress())

    def _progress(self):
        return (
            f"{len(self.strikes):,} of {len(self._plan.faults):,} faults, "
            f"{self._sent:,} of {self._plan.tasks:,} tasks, {self._open_tasks:,} open, "
            f"{self.archiver.runs.total()} archive runs, {self.teacher.done['imports']} imports, "
            f"{len(self._mishaps)} kinds of finding"
        )
