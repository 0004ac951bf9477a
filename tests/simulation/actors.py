"""The parts around the real machine, reduced to their protocol."""

from dataclasses import dataclass, field

import msgspec

from routebook.routing.fold import fold
from routebook.routing.machine import Machine
from routebook.routing.state import State, decode_state, encode_state
from routebook.schemas import events
from routebook.schemas.dispatch import Heartbeat, Report
from routebook.schemas.messages import Remote

_decode_event = msgspec.json.Decoder(events.Event).decode


@dataclass
class Assignment:
    ticket: int
    task: str
    attempt: int
    agent: str
    idempotent: bool
    accepted: bool
    in_doubt: bool


class Coordinator:
    """Leads until its append is fenced off, which may be long after another took over."""

    def __init__(self, world):
        self.world = world
        self.log_end = len(world.log)
        self.state = self._load()
        self.machine = Machine(self.state, world.now)
        self.tasks_read, self.results_read = self.state.tasks_read, self.state.results_read
        if "go on from the logged positions" in world.without:
            self.results_read = len(world.results)
        self.has_led = False
        self.tickets_inherited = self.state.tickets
        self.pending = []  # (event, its order)
        self.wants = []
        self.answers = []  # (pending events that it waits for, dispatcher, reports)
        held = [name for name, task in self.state.tasks.items() if task.holder]
        self.orders = [(self.state.tasks[name].holder, self._order(name)) for name in held]
        self.orders.sort(key=lambda entry: entry[1].ticket)
        self.owed = [name for name, task in self.state.tasks.items() if task.closed]
        self.submit(events.LeaderChanged(world.now, f"leader-{self.log_end}"))

    def _load(self):
        """Through a snapshot at a random point, so that what it omits shows."""
        state, log = State(), self.world.log
        cut = self.world.random.randint(0, len(log))
        for data in log[:cut]:
            fold(state, _decode_event(data))
        used, state = state.used, decode_state(encode_state(state))
        state.used.update(used)
        for data in log[cut:]:
            fold(state, _decode_event(data))
        return state

    def submit(self, given):
        for event in self.machine.step(given, self.world.now):
            order = self._order(event.task) if isinstance(event, events.Dispatched) else None
            self.pending.append((event, order))
            if "effects follow the commit" in self.world.without:
                self._run_effect(event, order)
        self.wants += [(*want, self.state.registry.revision) for want in self.machine.take_wants()]

    def commit(self, count):
        """False if this coordinator has been deposed."""
        world = self.world
        if self.log_end != len(world.log) and "fence the log" not in world.without:
            return False
        batch, self.pending = self.pending[:count], self.pending[count:]
        for event, order in batch:
            data = msgspec.json.encode(event)
            world.log.append(data)
            world.judge.on_event(_decode_event(data))
            if "effects follow the commit" not in world.without:
                self._run_effect(event, order)
        self.log_end, self.has_led = len(world.log), True
        self.answers = [(waits - len(batch), *rest) for waits, *rest in self.answers]
        return True

    def _run_effect(self, event, order):
        if order:
            self.orders.append((event.dispatcher, order))
        elif (
            isinstance(event, events.Closed)
            or (isinstance(event, events.Received) and event.request is None)
            or (isinstance(event, events.Decided) and event.choice.agent is None)
        ):
            self.owed.append(event.task)

    def _order(self, name):
        task = self.state.tasks[name]
        agent = self.state.registry.agents.get(task.agent)
        idempotent = bool(agent and agent.idempotent)
        return Assignment(
            task.ticket,
            name,
            task.attempt,
            task.agent,
            idempotent,
            bool(task.accepted),
            task.in_doubt,
        )


@dataclass
class Dispatcher:
    world: object
    name: str
    phase: str = "joining"
    seen: int = 0
    unsent: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    reports: list = field(default_factory=list)

    def heartbeat(self):
        if self.phase == "draining" and not (self.calls or self.unsent or self.reports):
            self.phase = "gone"
        heartbeat = Heartbeat(self.name, 3, self.seen, list(self.reports), self.phase)
        if "repeat a report until it is logged" in self.world.without:
            self.reports.clear()
        return heartbeat

    def take(self, order):
        if order.ticket > self.seen and self.phase != "gone":
            self.seen = order.ticket
            self.unsent.append(order)

    def send(self):
        """It does not check its lease: a freeze between that check and the send is just as bad."""
        order, world = self.unsent.pop(0), self.world
        if self.phase == "draining":
            self._report(order, "stopping")
        elif order.accepted:
            self.calls.append(order)
        elif order.in_doubt and world.has_result(order.task):
            pass
        elif order.in_doubt and not order.idempotent:
            world.store_result(order.task, "unknown")
        elif order.agent in world.agents_down:
            self._report(order, "unreachable")
        else:
            world.judge.on_run(order)
            self.calls.append(order)
            if world.random.random() < 0.3:
                self._report(order, "accepted", Remote(f"a2a-{order.ticket}"))

    def finish(self):
        world = self.world
        order = self.calls.pop(world.random.randrange(len(self.calls)))
        if world.declines(order):
            self._report(order, "declined")
        elif order.idempotent and not order.accepted and order.agent in world.agents_down:
            self._report(order, "cut_off")
        else:
            status = world.random.choice(["completed", "completed", "failed", "input_required"])
            world.store_result(order.task, status, Remote(f"a2a-{order.ticket}", "context"))

    def _report(self, order, kind, remote=None):
        self.reports.append(Report(order.ticket, order.task, kind, remote))
