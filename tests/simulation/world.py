"""A seeded schedule of everything that can happen to a coordinator.

To watch one seed: `python -m tests.simulation.world 17` prints its log.
"""

import random
import sys
import zlib

from msgspec.structs import replace

from routebook.routing import inputs
from routebook.routing.decide import NeedsAdvice, NeedsMatch
from routebook.routing.state import encode_state
from routebook.schemas import events
from routebook.schemas.agents import Agent, Card, Skill
from routebook.schemas.choices import Advice, Fit, Match, Request, Verdict
from routebook.schemas.control import Apply
from routebook.schemas.rules import Route, Rules, Tiebreaker
from tests.simulation.actors import Coordinator, Dispatcher
from tests.simulation.invariants import Invariants

AGENTS = ["ada", "bea", "cy", "dot", "eve"]
SKILLS = ["billing", "network"]
DOMAINS = [None, "inside", "outside"]
ROUTES = (
    Route("default", max_wait_ms=20_000),
    Route("inside", trust_domain="inside", fallback="ada", max_wait_ms=20_000, max_attempts=2),
    Route("judged", tiebreaker=Tiebreaker(), on_no_match="llm", max_wait_ms=20_000),
    Route("advised", strategy="any", fallback="ada", max_wait_ms=20_000),
)


class World:
    """`without` names rules to leave out, to show that the simulation notices."""

    def __init__(self, seed, without=()):
        self.random, self.without = random.Random(seed), set(without)
        self.now = 1_000_000
        self.log, self.tasks, self.results = [], [], []
        self.agents_down = set()
        self.judge = Invariants(self)
        self.dispatchers, self.dispatchers_made = [], 0
        self.late_heartbeats = []
        self.coordinators = [Coordinator(self)]
        self._revise(self.coordinators[0])
        self._commit(self.coordinators[0], everything=True)

    def run(self, steps=1500):
        work = {
            self._publish: 8,
            self._read_task: 10,
            self._read_result: 10,
            self._commit: 20,
            self._observe: 14,
            self._heartbeat: 16,
            self._deliver_orders: 12,
            self._answer_heartbeats: 12,
            self._work: 24,
            self._write_ending: 5,
            self._tick: 4,
        }
        trouble = {
            self._take_over: 1.2,
            self._trouble_a_dispatcher: 1.5,
            self._bounce: 2,
            self._late_heartbeat: 4,
            self._cancel: 1.5,
            self._revise: 0.7,
            self._trouble_an_agent: 2.5,
            self._erase_or_correct: 1,
            self._stray_result: 0.3,
        }
        moves = work | trouble
        for move in self.random.choices(list(moves), list(moves.values()), k=steps):
            if not self.dispatchers:
                self._hire()
            move(self.random.choice(self.coordinators))
        self._settle([move for move in work if move != self._publish])
        self.judge.check_the_end()
        return self

    def _settle(self, moves):
        """The trouble stops, and everything must come to an end."""
        leader = Coordinator(self)
        self.coordinators, self.agents_down = [leader], set()
        self._hire()
        for name in AGENTS:
            leader.submit(events.AgentCameUp(self.now, name))
            leader.submit(events.AgentResumed(self.now, name))
        for _ in range(3000):
            if not (
                self.judge.state.tasks or leader.pending or leader.tasks_read < len(self.tasks)
            ):
                break
            if all(dispatcher.phase in ("draining", "gone") for dispatcher in self.dispatchers):
                self._hire()
            for name in list(leader.state.down):
                leader.submit(events.AgentCameUp(self.now, name))
            for move in moves:
                move(leader)
        self._commit(leader, everything=True)
        assert encode_state(leader.state) == encode_state(self.judge.state), "the folds differ"

    # What the actors call

    def has_result(self, task):
        return task in self.judge.endings

    def store_result(self, task, status, remote=None):
        if not self.has_result(task) or "create a Result only once" in self.without:
            self.judge.on_result(task, status)
            self.results.append((task, status, remote))

    def declines(self, order):
        return zlib.crc32(f"{order.task} {order.agent}".encode()) % 6 == 0

    # Work

    def _publish(self, _):
        chance, pick = self.random.random, self.random.choice
        task = pick(self.tasks)[0] if self.tasks and chance() < 0.15 else f"task-{len(self.tasks)}"
        request = Request(
            route=pick(["default", "default", *(route.name for route in ROUTES)]),
            required_skills=(pick(SKILLS),) if chance() < 0.3 else (),
            trust_domain=pick(DOMAINS) if chance() < 0.3 else None,
            pin=pick(AGENTS) if chance() < 0.1 else None,
            conversation=pick(["one", "two"]) if chance() < 0.25 else None,
            deadline=self.now + self.random.randrange(8_000) if chance() < 0.15 else None,
        )
        self.tasks.append((task, request if chance() > 0.08 else None))

    def _read_task(self, leader):
        if leader.tasks_read < len(self.tasks):
            task, request = self.tasks[leader.tasks_read]
            leader.tasks_read += 1
            if request is None and "check for a duplicate before validating" in self.without:
                self.store_result(task, "invalid")
            leader.submit(inputs.Arrival(task, leader.tasks_read, self.now, "digest", request))

    def _read_result(self, leader):
        if leader.results_read < len(self.results):
            task, status, remote = self.results[leader.results_read]
            leader.results_read += 1
            leader.submit(inputs.Outcome(task, leader.results_read, "digest", status, remote))

    def _commit(self, leader, everything=False):
        count = len(leader.pending)
        if count and not leader.commit(count if everything else self.random.randint(1, count + 3)):
            self.coordinators.remove(leader)
            self.coordinators = self.coordinators or [Coordinator(self)]

    def _observe(self, leader):
        if not leader.wants:
            return
        task, want, revision = leader.wants.pop(self.random.randrange(len(leader.wants)))
        pick = self.random.choice
        if isinstance(want, NeedsMatch):
            values = sorted(self.random.choices([1_000, 6_000, 6_100, 9_000], k=2), reverse=True)
            skills = self.random.sample(SKILLS, 2)
            answer = Match("dice", tuple(map(Fit, AGENTS, skills, values)))
        elif isinstance(want, NeedsAdvice):
            answer = pick([Advice(failure="absent"), Advice(decided=True, pick=pick(AGENTS))])
        else:
            picked = Verdict(want.among, pick([*want.among, *AGENTS]))
            answer = pick([picked, picked, Verdict(want.among, failure="timeout")])
        leader.submit(inputs.Observation(task, answer, revision))

    def _heartbeat(self, leader):
        dispatcher = self.random.choice(self.dispatchers)
        heartbeat = dispatcher.heartbeat()
        self.late_heartbeats.append(heartbeat)
        if self.random.random() < 0.9:
            leader.submit(heartbeat)
            leader.answers.append((len(leader.pending), dispatcher, heartbeat.reports))

    def _answer_heartbeats(self, leader):
        while leader.answers and leader.answers[0][0] <= 0:
            _, dispatcher, reports = leader.answers.pop(0)
            if leader.log_end != len(self.log):
                continue  # a deposed leader finds out within a second, long before a lease ends
            if dispatcher.name in leader.state.dispatchers:
                dispatcher.reports = [r for r in dispatcher.reports if r not in reports]
                dispatcher.phase = "working" if dispatcher.phase == "joining" else dispatcher.phase
            elif dispatcher in self.dispatchers:
                self.dispatchers.remove(dispatcher)
                self._hire()

    def _deliver_orders(self, leader):
        if not leader.has_led:
            return
        dispatcher = self.random.choice(self.dispatchers)
        for name, order in leader.orders:
            if name == dispatcher.name:
                dispatcher.take(order)
        leader.orders = [entry for entry in leader.orders if entry[0] != dispatcher.name]

    def _work(self, _):
        dispatcher = self.random.choice(self.dispatchers)
        if dispatcher.unsent and self.random.random() < 0.6:
            dispatcher.send()
        elif dispatcher.calls:
            dispatcher.finish()

    def _write_ending(self, leader):
        if leader.owed and (task := leader.state.tasks.get(name := leader.owed.pop(0))):
            self.store_result(name, task.closed[0])

    def _tick(self, leader):
        self.now += self.random.choice([10, 100, 100, 300, 1_000])
        leader.submit(inputs.Tick())

    # Trouble

    def _take_over(self, leader):
        if self.random.random() < 0.5:
            self.coordinators.remove(leader)
        self.coordinators.append(Coordinator(self))

    def _hire(self, name=None):
        self.dispatchers_made += 1
        self.dispatchers.append(Dispatcher(self, name or f"dispatcher-{self.dispatchers_made}"))

    def _trouble_a_dispatcher(self, leader):
        dispatcher = self.random.choice(self.dispatchers)
        match self.random.choice(["kill", "stop", "freeze", "hire"]):
            case "kill":
                self.dispatchers.remove(dispatcher)
                reused = "name a dispatcher anew at each start" in self.without
                self._hire(dispatcher.name if reused else None)
            case "stop" if dispatcher.phase == "working":
                dispatcher.phase = "draining"
            case "freeze":
                self.now += 11_000
                for other in self.dispatchers:
                    if other is not dispatcher:
                        leader.submit(other.heartbeat())
                leader.submit(inputs.Tick())
            case "hire" if len(self.dispatchers) < 3:
                self._hire()

    def _bounce(self, leader):
        """Orders that no dispatcher has seen, and whose dispatcher is dead."""
        living = {dispatcher.name for dispatcher in self.dispatchers}
        for name, order in leader.orders:
            if name not in living and order.ticket > leader.tickets_inherited:
                leader.submit(inputs.NoResponders(name, [(order.ticket, order.task)]))

    def _late_heartbeat(self, leader):
        if self.late_heartbeats:
            leader.submit(self.random.choice(self.late_heartbeats[-40:]))

    def _cancel(self, leader):
        if leader.state.tasks:
            leader.submit(inputs.Cancellation(self.random.choice(list(leader.state.tasks))))

    def _revise(self, leader):
        chance, pick = self.random.random, self.random.choice
        agents = tuple(
            Agent(
                name=name,
                uri=name,
                url="http://127.0.0.1",
                card=Card(name, skills=(Skill(pick(SKILLS)),)) if chance() < 0.93 else None,
                trust_domain=pick(DOMAINS),
                cost_class=pick(["low", "medium", "medium"]),
                concurrency=pick([1, 2, 4]),
                idempotent=name == "eve",
            )
            for name in AGENTS
            if name == "ada" or chance() < 0.85
        )
        routes = tuple(route for route in ROUTES if route.name == "default" or chance() < 0.9)
        rules = replace(Rules(), explore_one_in=3, max_queue=8, card_wait_ms=2_000)
        leader.submit(Apply(agents, routes, rules=rules, prune=True))

    def _trouble_an_agent(self, leader):
        name = self.random.choice(AGENTS)
        if self.random.random() < 0.4:
            self.agents_down ^= {name}
        else:
            kinds = [events.AgentCameUp] * 4 + [events.AgentResumed] * 3 + [events.AgentPaused]
            leader.submit(self.random.choice(kinds)(self.now, name))

    def _erase_or_correct(self, leader):
        if finished := [task for task in leader.state.used if task not in leader.state.tasks]:
            task, right, wrong = self.random.choice(finished), *self.random.sample(AGENTS, 2)
            leader.submit(events.Corrected(self.now, task, 1, right, wrong, taught=True))
            if self.random.random() < 0.5:
                leader.submit(events.Erased(self.now, task, (1,)))
                leader.submit(events.Wiped(self.now, task))

    def _stray_result(self, _):
        self.store_result(f"task-{len(self.tasks) + 2}", "completed")


if __name__ == "__main__":
    world = World(int(sys.argv[1]))
    try:
        world.run()
    finally:
        print(*(line.decode() for line in world.log), sep="\n")
