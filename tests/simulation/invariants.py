"""The invariants, checked against the committed log and against what agents really did."""

from collections import Counter, defaultdict

from routebook.routing.decide import decide
from routebook.routing.fold import fold
from routebook.routing.state import State
from routebook.schemas import events

NEVER_RAN = {"unroutable", "undeliverable", "invalid", "canceled", "expired", "rejected", "denied"}


class Invariants:
    def __init__(self, world):
        self.world = world
        self.state = State()
        self.kinds = Counter()
        self.sequences = []
        self.received = set()
        self.runs = Counter()  # by (task, attempt)
        self.acted_on = defaultdict(set)  # task: attempts that an agent ran and did not decline
        self.endings = {}
        self.never_ran = set()  # according to their Results
        self.decided = {}  # (task, attempt): agent
        self.last_decision = {}  # by task
        self.review_requests = set()
        self.children = defaultdict(dict)  # parent: {part: child}

    def on_event(self, event):
        self.kinds[type(event).__name__] += 1
        match event:
            case events.Received():
                assert event.task not in self.received, "an id was admitted twice"
                self.received.add(event.task)
                if event.parent:
                    siblings = self.children[event.parent]
                    assert event.part not in siblings, "a request became two children"
                    siblings[event.part] = event.task
                self.sequences.append(event.sequence)
            case events.Duplicated():
                self.sequences.append(event.sequence)
            case events.Decided():
                self.kinds[event.choice.method] += 1
                self._check_decision(event)
                self._check_review(event)
                self.last_decision[event.task] = event
                if not event.choice.held:
                    self.decided[event.task, event.attempt] = event.choice.agent
            case events.Dispatched():
                self._check_dispatch(event)
            case events.Closed():
                self.kinds[event.code] += 1
                if self.state.tasks[event.task].split:
                    self._check_join(event)
            case events.Withdrawn() | events.Returned():
                self.kinds[event.reason] += 1
            case events.AgentWentDown():
                self.kinds[event.cause] += 1
            case events.Erased():
                assert event.task not in self.state.tasks, "an open task was erased"
        fold(self.state, event)

    def _check_decision(self, event):
        state = self.state
        task = state.tasks[event.task]
        numbers = state.decisions + 1, task.attempt + 1
        assert (event.number, event.attempt) == numbers, "a decision is out of sequence"
        assert not (task.agent or task.holder or task.may_have_run), "a live attempt was replaced"
        assert not task.split, "a split task was decided again"
        assert not (task.parent and event.choice.children), "a child was split again"
        replayed = decide(state, event.task, task.request, event.observed, task.declined)
        assert replayed == event.choice, "a decision does not replay"

    def _check_review(self, event):
        choice, review = event.choice, event.observed.review
        before = self.last_decision.get(event.task)
        was_held = bool(before and before.choice.held)
        assert bool(review) == was_held, "a held task was decided by others than a reviewer"
        if review:
            assert choice.agent == review.agent, "a reviewer's choice was changed"
            request = event.task, review.request
            assert request not in self.review_requests, "a review request acted twice"
            self.review_requests.add(request)
        elif choice.held:
            self.kinds[f"held: {choice.held}"] += 1
        elif choice.agent:
            route = self.state.registry.routes[event.route]
            is_due = (route.on_unsure == "review" and choice.confidence < route.min_confidence) or (
                route.on_strategy_failure == "review" and event.observed.advice.failure
            )
            assert not is_due, "a task got round its route's review"

    def _check_join(self, event):
        children, count = self.children[event.task], self.last_decision[event.task].choice.children
        assert sorted(children) == list(range(1, count + 1)), "a parent ended without a child"
        endings = [self.endings.get(child) for child in children.values()]
        assert all(endings), "a parent ended before its child"
        is_whole = set(endings) == {"completed"}
        assert is_whole == (event.status == "completed"), "a parent's status hides a child's"
        if event.status in NEVER_RAN:
            assert set(endings) == {event.status}, "a parent's status hides a child's"

    def _check_dispatch(self, event):
        state = self.state
        task = state.tasks[event.task]
        assert not task.holder and not task.closed, "a held or ended task was dispatched"
        agent = state.registry.agents[task.agent]
        if not task.may_have_run or (agent.idempotent and not task.accepted):
            route = state.registry.routes[task.request.route]
            domains = {route.trust_domain, task.request.trust_domain} - {None}
            assert domains <= {agent.trust_domain}, "a task left its trust domain"
            review = self.last_decision[event.task].observed.review
            is_approved = review and review.agent == agent.name
            assert is_approved or not agent.approval, "a task was sent without approval"
        if not task.may_have_run:
            held = sum(t.agent == agent.name and bool(t.holder) for t in state.tasks.values())
            assert held < agent.concurrency, "an agent's concurrency was exceeded"
            parent = state.tasks.get(task.parent)
            assert not (parent and parent.cancel_requested), "a canceled task's child was sent"
            assert not state.outage(agent.name), "a task went to an agent that is down or paused"
        if task.request.conversation:
            turns = state.conversations[task.request.conversation].turns
            assert turns[0] == event.task, "a turn ran out of order"

    def on_run(self, assignment, idempotent):
        task, attempt = assignment.task_id, assignment.attempt
        self.runs[task, attempt] += 1
        assert idempotent or self.runs[task, attempt] == 1, "an attempt ran twice"
        decided = self.decided.get((task, attempt))
        assert decided == assignment.agent, "an agent got a task that no logged Decision gave it"
        if not self.world.declines(assignment):
            self.acted_on[task].add(attempt)
            self._check_truth(task)

    def on_result(self, task, status, may_have_run):
        assert task not in self.endings, "a task has two Results"
        self.endings[task] = status
        self.kinds[status] += 1
        if status in NEVER_RAN and not may_have_run:
            self.never_ran.add(task)
        self._check_truth(task)

    def _check_truth(self, task):
        assert len(self.acted_on[task]) <= 1, "two attempts at one task both ran"
        if task in self.never_ran:
            assert not self.acted_on[task], f"a task that ran is called {self.endings[task]}"

    def check_the_end(self):
        world = self.world
        assert self.sequences == list(range(1, len(world.tasks) + 1)), "a message was not read once"
        assert not self.state.tasks, "a task never finished"
        assert not self.state.load, "an agent's load was miscounted"
        assert {task for task, _ in world.tasks} <= self.endings.keys(), "a task has no Result"
