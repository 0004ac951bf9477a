"""Routes tasks in this process, with the coordinator's state, fold and `decide`, but no log.

`Router` and `routebook eval` are both built on it.
"""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass

from msgspec.structs import replace

from routebook.client.fitting import Notify, inputs_of
from routebook.client.labelled import Labelled
from routebook.client.llm.prompt import TURN_CHARS, clip
from routebook.client.local_matcher import Advance, LocalMatcher
from routebook.matching.examples import Example
from routebook.routing.conversations import recent_turns
from routebook.routing.decide import NeedsMatch, NeedsVerdict, decide
from routebook.routing.examples import SetKey, keys_in_use
from routebook.routing.fold import fold
from routebook.routing.history import History
from routebook.routing.preview import check_route, preview, unaided, without_strategies
from routebook.routing.registry import Registry
from routebook.routing.requests import request_of
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.agents import Agent
from routebook.schemas.choices import Choice, Observations, Request, Verdict
from routebook.schemas.clock import now_ms
from routebook.schemas.control import Previewed
from routebook.schemas.errors import NotFound
from routebook.schemas.examples import ExampleSet, rows_in_force
from routebook.schemas.limits import EXAMPLE_CHARS
from routebook.schemas.messages import Remote, Status, Task
from routebook.schemas.tasks import text_of
from routebook.schemas.turns import Turn

AskLlm = Callable[[NeedsVerdict], Verdict]

_OPEN_TURNS = 10_000  # past this, the oldest counts as answered


@dataclass
class _OpenTurn:
    """A conversation's latest turn. It stays open until the next, so that a reply can be added."""

    key: str  # its name in the state
    asks: bool = False


class LocalRouting:
    """Routes without strategies or success rates. Threads may share it."""

    def __init__(self, registry: Registry, notify: Notify) -> None:
        configured = (ExampleSet(a.examples) for a in registry.agents.values() if a.examples)
        self._sets = {SetKey("set", each.digest()): each for each in configured}
        agents = {name: agent.without_text() for name, agent in registry.agents.items()}
        self.registry = replace(registry, agents=agents)
        self.matcher = LocalMatcher(registry.settings.matcher, self._inputs, notify)
        self._state = State(registry=without_strategies(self.registry))
        self._turns: OrderedDict[str, _OpenTurn] = OrderedDict()  # by conversation
        self._texts: OrderedDict[int, Turn] = OrderedDict()  # of recent turns, by number
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    @property
    def changes(self) -> int:
        """Counts the changes to the examples."""
        return self._state.examples.changes

    def learn(self, rows: Sequence[Labelled], advance: Advance = lambda steps: None) -> int:
        """Fit the matcher to these examples too, and return how many of them are new."""
        with self._lock:
            keys = (SetKey("set", each.digest) for each in self._state.examples.imports)
            if examples := ExampleSet.of_new(rows, rows_in_force(self._sets[key] for key in keys)):
                digest, count = examples.digest(), len(examples.texts)
                self._sets[SetKey("set", digest)] = examples
                fold(self._state, events.ExamplesImported(now_ms(), "", digest, count))
        if not examples:
            return 0
        self.matcher.refit(advance)
        return len(examples.texts)

    def decide(
        self, task: Task, task_id: str, route: str, ask: AskLlm, is_child: bool = False
    ) -> events.Decided:
        request, observed = replace(self._request(task, route), is_child=is_child), Observations()
        if task.conversation:
            with self._lock:
                self._end_turn(task.conversation)
        while True:
            with self._lock:
                outcome = decide(self._state, task_id, request, observed)
                if isinstance(outcome, Choice):
                    return self._record(task, task_id, request, unaided(outcome), observed)
            if isinstance(outcome, NeedsMatch):
                match = self.matcher.match(text_of(task), outcome.allowed)
                observed = replace(observed, match=match)
            else:
                assert isinstance(outcome, NeedsVerdict)
                observed = replace(observed, verdict=ask(outcome))

    def preview(self, task: Task, task_id: str, route: str) -> Previewed:
        request, match = self._request(task, route), None
        while True:
            with self._lock:
                state = self._state_for_preview(task.conversation)
                outcome = preview(state, task_id, request, now_ms(), match)
            if isinstance(outcome, Previewed):
                return outcome
            match = self.matcher.match(text_of(task), outcome.allowed)

    def replied(self, conversation: str, text: str, asks: bool) -> None:
        with self._lock:
            if conversation not in self._turns:
                raise NotFound(f"no turn of the conversation {conversation!r} awaits a reply")
            turn = self._turns[conversation]
            turn.asks = asks
            if (number := self._state.tasks[turn.key].sequence) in self._texts:
                self._texts[number] = replace(self._texts[number], reply=clip(text, TURN_CHARS))

    def earlier_turns(self, task: Task, route: str) -> list[Turn]:
        """Return the turns of the task's conversation that the LLM may see."""
        with self._lock:
            past = recent_turns(self._state, Request(route, conversation=task.conversation))
            return [self._texts[t.task_sequence] for t in past if t.task_sequence in self._texts]

    def _request(self, task: Task, route: str) -> Request:
        check_route(self.registry, route)
        return request_of(task, route, self.registry, task.conversation)

    def _state_for_preview(self, conversation: str | None) -> State:
        """Return a copy of the state in which the conversation's open turn has ended."""
        state = replace(self._state, registry=self.registry)
        if conversation and (turn := self._turns.get(conversation)):
            state.conversations = {conversation: deepcopy(state.conversations[conversation])}
            state.tasks = {turn.key: state.tasks[turn.key]}
            state.load, state.finished, state.history = dict(state.load), {}, History()
            _finish(state, turn)
        return state

    def _record(
        self, task: Task, task_id: str, request: Request, choice: Choice, observed: Observations
    ) -> events.Decided:
        state, now, number = self._state, now_ms(), next(self._numbers)
        revision = self.registry.revision
        event = events.Decided(now, task_id, 1, number, revision, request.route, choice, observed)
        if request.conversation is None and not (observed.verdict and observed.verdict.pick):
            return event  # it changes nothing that a later decision reads
        changes, key = self.changes, self._key_for(task_id, number)
        if request.conversation:
            self._end_turn(request.conversation)  # a turn that another thread began
        fold(state, events.Received(now, key, number, "", request))
        # There is no reviewer here, so a conversation goes on with the proposed agent.
        fold(state, replace(event, task=key, choice=replace(choice, held=None)))
        if self.changes != changes:
            self._sets[SetKey("task", key)] = ExampleSet((text_of(task)[:EXAMPLE_CHARS],))
        if request.conversation is None:
            _finish(state, _OpenTurn(key))
        else:
            self._turns[request.conversation] = _OpenTurn(key)
            self._texts[number] = Turn(clip(text_of(task), TURN_CHARS), choice.agent or "", "")
            if len(self._texts) > _OPEN_TURNS:
                self._texts.popitem(last=False)
            if len(self._turns) > _OPEN_TURNS:
                self._end_turn(next(iter(self._turns)))
        return event

    def _key_for(self, task_id: str, number: int) -> str:
        """Return a unique key for the task, since a caller may reuse an id that is still open."""
        return f"{task_id}#{number}" if task_id in self._state.tasks else task_id

    def _end_turn(self, conversation: str) -> None:
        if turn := self._turns.pop(conversation, None):
            _finish(self._state, turn)

    def _inputs(self) -> tuple[list[Agent], list[Example]]:
        with self._lock:
            in_use = keys_in_use(self.registry, self._state.examples)
            self._sets = {key: each for key, each in self._sets.items() if key in in_use}
            return inputs_of(self.registry, self._state.examples, self._sets.get, {})


def _finish(state: State, turn: _OpenTurn) -> None:
    remote = Remote(turn.key) if state.tasks[turn.key].agent else None
    answered: Status = "input_required" if turn.asks else "completed"
    status = answered if remote else "unroutable"
    fold(state, events.Finished(now_ms(), turn.key, 0, "", status, remote))
    state.history = History()
    state.used.clear()
