"""A seeded schedule of everything that can happen to coordinators, dispatchers and agents.

To watch one seed: `python -m tests.simulation.world 17` prints its log.
"""

import random
import sys
import zlib
from collections import Counter

from msgspec.structs import replace

from routebook.routing import inputs
from routebook.routing.decide import NeedsAdvice, NeedsMatch
from routebook.routing.state import encode_state
from routebook.schemas import events
from routebook.schemas.agents import Agent, Card, Skill
from routebook.schemas.choices import (
    UNKNOWN_NAME,
    Advice,
    Fit,
    Match,
    Part,
    Request,
    Review,
    Verdict,
)
from routebook.schemas.control import Apply
from routebook.schemas.rules import Route, Rules, Tiebreaker
from routebook.schemas.subjects import full_id, split_id
from tests.simulation.actors import Coordinator, Dispatcher
from tests.simulation.invariants import Invariants

AGENTS = ["ada", "bea", "cy", "dot", "eve"]
SKILLS = ["billing", "network"]
ILLNESSES = ["down", "down", "breaks", "throttles", "refuses"]
DOMAINS = [None, "inside", "outside"]
ROUTES = (
    Route("default", max_wait_ms=20_000),
    Route("inside", trust_domain="inside", fallback="ada", max_wait_ms=20_000, max_attempts=2),
    Route("judged", tiebreaker=Tiebreaker(), on_no_match="llm", max_wait_ms=20_000),
    Route("advised", strategy="any", fallback="ada", max_wait_ms=20_000),
    Route("careful", on_unsure="review", fallback="ada", max_wait_ms=20_000),
    Route("guarded", strategy="any", on_strategy_failure="review", max_wait_ms=20_000),
)
ROUTES += tuple(replace(route, name=f"split-{route.name}", split=True) for route in ROUTES)
PRODUCERS = [None, "busy", "busy", "busy", "quiet"]  # they all use the same ids


class World:
    """`without` names rules to leave out, to show that the simulation notices."""

    def __init__(self, seed, without=()):
        self.random, self.without = random.Random(seed), set(without)
        self.now = 1_000_000  # the monotonic clock
        self.clock_step = 0
        self.log, self.tasks, self.results = [], [], []
        self.settled = {}  # (task, attempt): outcome
        self.origins = {}  # child: (parent, part)
        self.sent = Counter()  # by producer
        self.illnesses = {}  # by agent
        self.in_transit = []  # (leader, dispatcher, Assignments)
        self.judge = Invariants(self)
        self.dispatchers, self.dispatchers_made = [], 0
        self.late_heartbeats = []
        self.coordinators = [Coordinator(self)]
        self._revise(self.coordinators[0])
        self._commit(self.coordinators[0], everything=True)

    @property
    def wall_clock(self):
        return self.now + self.clock_step

    def run(self, steps=1500):
        work = {
            self._publish: 8,
            self._read_task: 10,
            self._read_result: 10,
            self._commit: 20,
            self._observe: 14,
            self._heartbeat: 16,
            self._send_assignments: 12,
            self._work: 40,
            self._probe_and_reread: 3,
            self._review: 4,
            self._write_ending: 5,
            self._store_child: 4,
            self._tick: 4,
        }
        faults = {
            self._take_over: 1.2,
            self._disturb_a_dispatcher: 1.5,
            self._lose_or_delay_assignments: 2,
            self._step_the_clock: 0.3,
            self._late_heartbeat: 4,
            self._cancel: 1.5,
            self._revise: 0.7,
            self._disturb_an_agent: 2.5,
            self._erase_or_correct: 1,
            self._stray_result: 0.3,
        }
        moves = work | faults
        for move in self.random.choices(list(moves), list(moves.values()), k=steps):
            if not self._working():
                self._add_dispatcher()
            move(self.random.choice(self.coordinators))
        self._settle([move for move in work if move != self._publish])
        self.judge.check_the_end()
        return self

    def _settle(self, moves):
        """The faults stop, and everything must come to an end."""
        leader = Coordinator(self)
        self.coordinators, self.illnesses = [leader], {}
        self._add_dispatcher()
        for name in AGENTS:
            leader.submit(events.AgentCameUp(self.now, name))
            leader.submit(events.AgentResumed(self.now, name))
        for _ in range(3000):
            if not (
                self.judge.state.tasks or leader.pending or leader.tasks_read < len(self.tasks)
            ):
                break
            for name in list(leader.state.down):
                leader.submit(events.AgentCameUp(self.now, name))
            for move in moves:
                if not self._working():
                    self._add_dispatcher()
                move(leader)
        self._commit(leader, everything=True)
        assert encode_state(leader.state) == encode_state(self.judge.state), "the folds differ"

    def _working(self):
        return [dispatcher for dispatcher in self.dispatchers if not dispatcher.is_closed]

    def _named(self, name):
        return next((one for one in self.dispatchers if one.name == name), None)

    # What the actors call

    def ask_holder(self, name, ticket):
        if not (dispatcher := self._named(name)):
            return "ended"
        return dispatcher.answer_successor(ticket) if self.random.random() < 0.8 else None

    def has_result(self, task):
        return task in self.judge.endings

    def store_result(self, task, status, remote=None, code=None, may_have_run=False):
        if not self.has_result(task) or "create a Result only once" in self.without:
            self.judge.on_result(task, status, may_have_run)
            self.results.append((task, status, remote, code))

    def settle(self, assignment, outcome):
        return self.settled.setdefault((assignment.task_id, assignment.attempt), outcome) == outcome

    def declines(self, assignment):
        return zlib.crc32(f"{assignment.task_id} {assignment.agent}".encode()) % 6 == 0

    # Work

    def _publish(self, _):
        chance, pick = self.random.random, self.random.choice
        producer = pick(PRODUCERS)
        self.sent[producer] += chance() > 0.15  # else the last id is used again
        task = full_id(producer, f"task-{self.sent[producer]}")
        request = Request(
            route=pick(["default", "default", *(route.name for route in ROUTES)]),
            required_skills=(pick([*SKILLS * 3, UNKNOWN_NAME]),) if chance() < 0.3 else (),
            trust_domain=pick(DOMAINS) if chance() < 0.3 else None,
            pin=pick(AGENTS) if chance() < 0.1 else None,
            conversation=full_id(producer, pick(["one", "one", "two"]))
            if chance() < 0.25
            else None,
            deadline=self.wall_clock + self.random.randrange(8_000) if chance() < 0.15 else None,
        )
        self.tasks.append((task, request if chance() > 0.08 else None))

    def _read_task(self, leader):
        if leader.tasks_read < len(self.tasks):
            task, request = self.tasks[leader.tasks_read]
            leader.tasks_read += 1
            if request is None and "check for a duplicate before validating" in self.without:
                self.store_result(task, "invalid")
            parent, part = self.origins.get(task, (None, 0))
            origin = {"producer": split_id(task)[0], "parent": parent, "part": part}
            leader.submit(
                inputs.Arrival(
                    task, leader.tasks_read, self.wall_clock, "digest", request, **origin
                )
            )

    def _store_child(self, leader):
        if owed := next(leader.children):
            parent, part, request = owed
            child = f"{parent}-part-{part}"
            if "give a child the same id under every leader" in self.without:
                child += f"-{len(self.tasks)}"
            self.origins[child] = parent, part
            self.tasks.append((child, replace(request, is_child=True)))

    def _read_result(self, leader):
        if leader.results_read < len(self.results):
            task, *ending = self.results[leader.results_read]
            leader.results_read += 1
            leader.submit(inputs.Outcome(task, leader.results_read, "digest", *ending))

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
            answer = Match("dice", fits := tuple(map(Fit, AGENTS, skills, values)))
            if self.random.random() < 0.3:
                parts = tuple(Part(0, 1, fit, pick([6_000, 9_000, 9_000])) for fit in fits)
                answer = Match("dice", fits, (4_500, 4_500), parts)
        elif isinstance(want, NeedsAdvice):
            answer = pick([Advice(failure="absent"), Advice(decided=True, pick=pick(AGENTS))])
        else:
            picked = Verdict(want.among, pick([*want.among, *AGENTS]))
            answer = pick([picked, picked, Verdict(want.among, failure="timeout")])
            if want.may_split and not answer.failure:
                answer = replace(answer, requests=pick([0, 1, 2, 3, 8]))
        leader.submit(inputs.Observation(task, answer, revision))

    def _heartbeat(self, leader):
        dispatcher = self.random.choice(self.dispatchers)
        if dispatcher.has_lapsed:
            if not dispatcher.held and self.random.random() < 0.2:
                self.dispatchers.remove(dispatcher)
            return
        heartbeat = dispatcher.heartbeat()
        self.late_heartbeats.append(heartbeat)
        if leader.has_led and self.random.random() < 0.9:
            leader.on_heartbeat(heartbeat, lambda lease: dispatcher.on_lease(heartbeat, lease))

    def _send_assignments(self, leader, deliver=True):
        if leader.has_led:
            self.in_transit += [(leader, *sent[:2]) for sent in leader.channels.messages()]
        while deliver and self.in_transit:
            sender, name, message = self.in_transit.pop(0)
            if dispatcher := self._named(name):
                dispatcher.take(message)
            else:
                sender.on_no_responders(name, message)

    def _work(self, _):
        if held := [one for dispatcher in self.dispatchers for one in dispatcher.held.values()]:
            self.random.choice(held).work()

    def _probe_and_reread(self, leader):
        for name in leader.machine.agents_to_probe():
            leader.submit(inputs.Probed(name, self.illnesses.get(name) in (None, "breaks")))
        for task in list(leader.machine.lifecycle.to_reread)[:1]:
            request = replace(leader.state.tasks[task].request, required_skills=("billing",))
            leader.submit(inputs.Reread(task, request))

    def _review(self, leader):
        """Reviewers also name barred agents, repeat requests, and pick tasks that are not held."""
        tasks, pick = leader.state.tasks, self.random.choice
        if names := [name for name in tasks if tasks[name].hold or self.random.random() < 0.1]:
            hold = tasks[name := pick(names)].hold
            agent = pick([*[hold and hold.agent] * 5, pick(AGENTS), pick(AGENTS), None])
            request = f"request-{self.random.randrange(20)}"
            leader.submit(inputs.ReviewGiven(name, Review(agent, "kim", True, request)))

    def _write_ending(self, leader):
        if leader.owed and (task := leader.state.tasks.get(name := leader.owed.pop(0))):
            self.store_result(name, task.closed[0])

    def _tick(self, leader):
        self.now += self.random.choice([10, 100, 100, 300, 1_000])
        leader.submit(inputs.Tick())

    # Faults

    def _take_over(self, leader):
        if self.random.random() < 0.5:
            self.coordinators.remove(leader)
        self.coordinators.append(Coordinator(self))

    def _add_dispatcher(self, name=None):
        self.dispatchers_made += 1
        self.dispatchers.append(Dispatcher(self, name or f"dispatcher-{self.dispatchers_made}"))

    def _disturb_a_dispatcher(self, leader):
        dispatcher = self.random.choice(self.dispatchers)
        match self.random.choice(["kill", "stop", "freeze", "add"]):
            case "kill":
                self.dispatchers.remove(dispatcher)
                reused = "name a dispatcher anew at each start" in self.without
                self._add_dispatcher(dispatcher.name if reused else None)
            case "stop" if dispatcher.phase == "working":
                dispatcher.phase, dispatcher.is_closed = "draining", True
            case "freeze":
                self.now += 11_000
                for other in self.dispatchers:
                    if other is not dispatcher and not other.has_lapsed:
                        leader.on_heartbeat(other.heartbeat(), lambda lease: None)
                leader.submit(inputs.Tick())
            case "add" if len(self._working()) < 3:
                self._add_dispatcher()

    def _lose_or_delay_assignments(self, leader):
        self._send_assignments(leader, deliver=False)
        if self.in_transit and self.random.random() < 0.5:
            self.in_transit.pop(self.random.randrange(len(self.in_transit)))

    def _step_the_clock(self, _):
        self.clock_step += self.random.choice([15_000, 7_200_000, -900_000 - self.clock_step])

    def _late_heartbeat(self, leader):
        if self.late_heartbeats:
            leader.on_heartbeat(self.random.choice(self.late_heartbeats[-40:]), lambda lease: None)

    def _cancel(self, leader):
        if leader.state.tasks:
            leader.submit(inputs.Cancellation(self.random.choice(list(leader.state.tasks))))
        for digest, conversation in leader.state.conversations.items():
            if conversation.question:
                leader.submit(
                    events.QuestionCanceled(self.now, "asked", digest, conversation.agent)
                )
                break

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
                approval=chance() < 0.12,
                share=3_000 if chance() < 0.1 else None,
            )
            for name in AGENTS
            if name == "ada" or chance() < 0.85
        )
        routes = tuple(route for route in ROUTES if route.name == "default" or chance() < 0.9)
        rules = replace(Rules(), explore_one_in=3, max_queue=8, card_wait_ms=2_000)
        leader.submit(Apply(agents, routes, rules=rules, prune=True))

    def _disturb_an_agent(self, leader):
        name = self.random.choice(AGENTS)
        if self.random.random() < 0.4:
            if not self.illnesses.pop(name, None):
                self.illnesses[name] = self.random.choice(ILLNESSES)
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
        self.store_result(f"task-{self.sent[None] + 1}", "completed")


if __name__ == "__main__":
    world = World(int(sys.argv[1]))
    try:
        world.run()
    finally:
        print(*(line.decode() for line in world.log), sep="\n")
