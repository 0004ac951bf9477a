"""Writes a log by driving the coordinator's state machine, with no clock, agent or LLM.

What a coordinator would have stored collects in `outbox`, and `publish` puts it into NATS.
"""

import asyncio
from contextlib import asynccontextmanager

import msgspec
from msgspec.structs import replace

from routebook.broker.requests import respond
from routebook.routing.decide import NeedsAdvice, NeedsMatch
from routebook.routing.decisions import decision_of
from routebook.routing.inputs import Arrival, Observation, Outcome
from routebook.routing.machine import Machine
from routebook.routing.requests import request_of
from routebook.routing.state import SNAPSHOT_FORMAT, State, encode_state
from routebook.schemas import events
from routebook.schemas.choices import Match, Note
from routebook.schemas.control import AskKeys, ContentKeys
from routebook.schemas.dispatch import Heartbeat, Report
from routebook.schemas.messages import Result
from routebook.schemas.subjects import Names, key_of, split_id
from routebook.schemas.tasks import InvalidTask, parse_task, text_of
from routebook.store.batches import Chain, encode_batch, hash_of
from routebook.store.merkle import BatchLeaves, Frontier
from routebook.store.signatures import key_statement, sign_log, signed_event
from routebook.store.snapshots import Snapshot, store_snapshot

START_MS = 1_767_258_000_000  # 2026-01-01 09:00 UTC
encode = msgspec.json.encode


class Scribe:
    def __init__(self, keys, namespace, match=None):
        """`match(text, allowed)` gives the fits. By default the real matcher does, on words."""
        self.keys, self.names, self.now = keys, Names(namespace), START_MS
        self.state, self.chain, self.tree = State(), Chain(), Frontier()
        self.machine = Machine(self.state, self.now)
        self.dispatcher = None
        self.outbox = []  # (subject, message)
        self.erased = set()
        self.match = match or self._match_words
        self._events, self._snapshots, self._wipes = [], [], []
        self._tasks, self._stored, self._taught = {}, {}, {}
        self._sequences = dict.fromkeys(("task", "result", "note"), 0)
        public_key = keys.new_signing_key()
        self.step(
            events.LogOpened(self.now, events.LOG_FORMAT, namespace, public_key, keys.secret_check)
        )
        self.step(events.LeaderChanged(self.now, "leader-1"))

    def step(self, given):
        emitted = self.machine.step(given, self.now)
        self._events += emitted
        for event in emitted:
            if isinstance(event, events.Decided):
                decision = decision_of(event, self.chain.position + 1, self.state.registry)
                self.outbox.append((self.names.decisions(event.route), encode(decision)))
                self._keep(event.task, self.names.decision_stream, event.number)
        return emitted

    def commit(self):
        if self._events:
            chain, encoded = self.chain, list(map(encode, self._events))
            batch = encode_batch(chain.position + 1, chain.head, self.state.leader, encoded)
            chain.advance(batch)
            self.tree.extend(BatchLeaves(batch, self.state.secret_check).hashes())
            self.outbox.append((self.names.log, batch))
            self._events = []

    def join(self, dispatcher, capacity=1000):
        self.dispatcher = dispatcher
        self.step(Heartbeat(dispatcher, capacity, phase="joining"))

    def send(
        self, task_id, text=None, *, route="default", llm=None, strategy=None, origin=(), **fields
    ):
        """`llm` and `strategy` are their answers, or functions from the question to them.

        `origin` makes the task a child: it is the parent's id and the child's number.
        """
        data = encode({"id": task_id, "text": text, **fields})
        self.send_bytes(task_id, data, route, llm, strategy, origin)

    def send_bytes(self, task_id, data, route="default", llm=None, strategy=None, origin=()):
        sequence = self.store("task", self.names.tasks(route), task_id, data)
        try:
            task = parse_task(data)
            conversation = task.conversation and self.keys.conversation(task.conversation)
            request = request_of(task, route, self.state.registry, conversation)
            self._tasks.setdefault(task_id, (text_of(task), sequence, llm, strategy))
        except InvalidTask:
            request = None
        arrival = Arrival(task_id, sequence, self.now, self.keys.digest(task_id, data), request)
        arrival = replace(arrival, producer=split_id(task_id)[0])
        if origin:
            request = replace(request, is_child=True)
            arrival = replace(arrival, request=request, parent=origin[0], part=origin[1])
        self.step(arrival)
        self.observe()

    def observe(self):
        while wants := self.machine.take_needs():
            for task_id, want in wants:
                text, _, llm, strategy = self._tasks[task_id]
                if isinstance(want, NeedsMatch):
                    answer = self.match(text, want.allowed)
                else:
                    answer = strategy if isinstance(want, NeedsAdvice) else llm
                    answer = answer(want) if callable(answer) else answer
                self.step(Observation(task_id, answer, self.state.registry.revision))

    def note(self, task_id, words):
        subject, data = self.names.notes(key_of(task_id), "llm"), words.encode()
        sequence = self.store("note", subject, task_id, data)
        return Note(sequence, self.keys.digest(task_id, data))

    def report(self, task_id, kind, remote=None):
        task = self.state.tasks[task_id]
        reports = [Report(task.ticket, task_id, kind, remote)]
        self.step(Heartbeat(task.holder, 1000, reports=reports))
        self.observe()

    def finish(self, task_id, status="completed", text="Done.", remote=None):
        task = self.state.tasks.get(task_id)
        status = task.closed[0] if task and task.closed else status
        result = Result(task_id=task_id, status=status, text=text, remote=remote)
        if task:
            result.agent, result.task_sequence = task.agent, task.sequence
        sequence, data = self._store_result(result)
        self.step(Outcome(task_id, sequence, self.keys.digest(task_id, data), status, remote))
        self.observe()

    def run(self, task_id, text=None, status="completed", **options):
        """A whole task, a second after the last."""
        self.now += 1000
        self.step(Heartbeat(self.dispatcher, 1000))
        self.send(task_id, text, **options)
        self.commit()
        self.finish(task_id, status)
        self.commit()

    def teach(self, task_id, right, wrong):
        text, sequence, *_ = self._tasks[task_id]
        self._taught[task_id] = text
        self.step(events.Corrected(self.now, task_id, sequence, right, wrong, taught=True))

    def erase(self, task_id):
        stored, names = self._stored.pop(task_id), self.names
        tasks = tuple(sequence for stream, sequence in stored if stream == names.task_stream)
        numbers = tuple(sequence for stream, sequence in stored if stream == names.decision_stream)
        self.step(events.Erased(self.now, task_id, tasks, numbers))
        self._wipes += stored
        self.erased.add(task_id)
        self._store_result(Result(task_id=task_id, status="erased", task_sequence=tasks[0]))
        self.step(events.Wiped(self.now, task_id))

    def erase_duplicate(self, task_id):
        """Erase the task's last message alone."""
        stream, sequence = self._stored[task_id].pop()
        self._wipes.append((stream, sequence))
        self.step(events.DuplicatesErased(self.now, task_id, (sequence,)))

    def forget(self):
        """Lets go of what only `erase`, `teach` and open tasks need."""
        self._tasks, self._stored = {}, {}

    def sign(self):
        self.commit()
        key = self.keys.signing_key(self.state.public_key)
        checkpoint = sign_log(key, self.names.namespace, self.chain, self.tree)
        self.step(signed_event(self.now, checkpoint))
        self.commit()
        return checkpoint

    def rotate_key(self):
        public_key = self.keys.new_signing_key()
        endorsement = self._signature(key_statement(self.names.namespace, public_key))
        self.step(events.KeyRotated(self.now, public_key, endorsement))

    def snapshot(self):
        state, data = self.state, encode_state(self.state)
        self.step(events.SnapshotTaken(self.now, SNAPSHOT_FORMAT, hash_of(data)))
        self.commit()
        taken = Snapshot(
            self.chain.sequence, self.now, state.tasks_read, state.used_ids, state.decisions
        )
        self._snapshots.append((taken, data))

    async def publish(self, bus):
        self.commit()
        for start in range(0, len(self.outbox), 200):
            messages = self.outbox[start : start + 200]
            replies = [await bus.send(subject, data, timeout_s=60) for subject, data in messages]
            for reply in await asyncio.gather(*replies):
                bus.acknowledged(reply)
        for snapshot in self._snapshots:
            await store_snapshot(bus, *snapshot)
        for stream, sequence in self._wipes:
            await bus.api(f"STREAM.MSG.DELETE.{stream}", {"seq": sequence})
        self.outbox, self._snapshots, self._wipes = [], [], []

    @asynccontextmanager
    async def giving_keys(self, bus):
        """Answers the control verb `keys`, as a coordinator does."""

        async def answer(message):
            asked = msgspec.json.decode(message.data, type=AskKeys).task_ids
            keys = {each: self.keys.task_key(each).hex() for each in set(asked) - self.erased}
            await respond(bus, message.reply, ContentKeys(keys))

        async with bus.listening(self.names.control("keys"), answer):
            await bus.connection.flush()
            yield

    def _signature(self, statement):
        return self.keys.signing_key(self.state.public_key).sign(statement).hex()

    def _store_result(self, result):
        task_id, data = result.full_id, encode(result)
        subject = self.names.results(key_of(task_id))
        return self.store("result", subject, task_id, data), data

    def store(self, kind, subject, task_id, data):
        self._sequences[kind] += 1
        self.outbox.append((subject, data))
        self._keep(task_id, getattr(self.names, f"{kind}_stream"), self._sequences[kind])
        return self._sequences[kind]

    def _keep(self, task_id, stream, sequence):
        self._stored.setdefault(task_id, []).append((stream, sequence))

    def _match_words(self, text, allowed) -> Match:
        from routebook.matching.examples import Example
        from routebook.matching.matcher import Matcher

        labels = self.state.examples.by_people.items()
        taught = [(task, (label.agent, label.sequence)) for task, label in labels]
        examples = [Example(self._taught[task], agent, "person") for task, (agent, _) in taught]
        matcher = Matcher(self.state.registry.agents.values(), examples=examples)
        return matcher.match_many([text], [allowed])[0]
