"""`routebook.Router`: routing in the caller's process, with no NATS server and no log."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from routebook.agents.function_calls import Function
from routebook.client import evaluation
from routebook.client.configs import read_config
from routebook.client.labelled import Examples, LabelledReader
from routebook.client.local_registry import Agents, by_name, config_of, registry_of
from routebook.client.local_routing import LocalRouting
from routebook.client.loop_thread import LoopThread
from routebook.client.outgoing import Outgoing, TaskFields, TaskLike, prepare
from routebook.routing.children import split_of
from routebook.routing.decide import NeedsVerdict
from routebook.routing.decisions import decision_of, hold_in_words
from routebook.routing.preview import check_route
from routebook.schemas.choices import Verdict
from routebook.schemas.control import Apply, Previewed
from routebook.schemas.errors import NotFound, Refused
from routebook.schemas.messages import Decision, Task
from routebook.schemas.subjects import DEFAULT_ROUTE
from routebook.schemas.tasks import requests_in, text_of

if TYPE_CHECKING:
    from routebook.client.llm.tiebreaker import LlmAnswer, LlmTiebreaker

logger = logging.getLogger("routebook")


class Router:
    """Decides where tasks go, as the service would with the same configuration and examples.

    `agents` is a list of functions, each described by its name and docstring. Or it is a dict from
    a name to such a function, a description, an A2A agent's URL, or the keys of an agent's table
    in `routebook.toml`. `sections` are that file's other tables, such as `routes` and `matcher`.
    Threads may share a Router.
    """

    def __init__(self, agents: Agents | Apply, **sections: Mapping[str, Any]) -> None:
        named = {} if isinstance(agents, Apply) else by_name(agents)
        config = agents if isinstance(agents, Apply) else config_of(named, sections)
        self._functions = {name: given for name, given in named.items() if callable(given)}
        self._routing = LocalRouting(registry_of(config, logger.warning), logger.warning)
        self._registry = self._routing.registry
        self._llm: tuple[LoopThread, LlmTiebreaker] | None = None
        self._opening = threading.Lock()

    @classmethod
    def from_config(cls, path: str | Path = "routebook.toml") -> Self:
        """Read a configuration file. Cards come from their files, or else from the agents."""
        return cls(read_config(path))

    def route(
        self, task: TaskLike = None, /, *, route: str | None = None, **fields: Unpack[TaskFields]
    ) -> Decision:
        """Decide where the task goes. This blocks while the route's LLM is asked."""
        return self._route(prepare(task, route, fields))[0]

    def _route(self, outgoing: Outgoing, is_child: bool = False) -> tuple[Decision, Sequence[str]]:
        """Return the Decision and, if that splits the task, the text of each request."""
        routing, answers = self._routing, []
        if (known := self._registry.routes.get(outgoing.route)) and known.strategy:
            raise Refused(
                f"the route {known.name} has a strategy, which only the service can ask; "
                "`preview` shows the choice without it"
            )

        def ask(question: NeedsVerdict) -> Verdict:
            answers.append(self._ask_llm(question, outgoing.task, outgoing.route))
            return answers[-1].verdict

        changes = routing.changes
        decided = routing.decide(outgoing.task, outgoing.task_id, outgoing.route, ask, is_child)
        if routing.changes != changes:
            routing.matcher.refit_later()
        reasoning, requests = answers[-1][1:] if answers else ("", ())
        if decided.choice.children and not requests:
            requests = requests_in(text_of(outgoing.task), split_of(decided).spans)
        return decision_of(decided, 0, self._registry, reasoning), requests

    async def aroute(
        self, task: TaskLike = None, /, *, route: str | None = None, **fields: Unpack[TaskFields]
    ) -> Decision:
        """`route`, without blocking the running event loop."""
        return await asyncio.to_thread(self.route, task, route=route, **fields)

    def preview(
        self, task: TaskLike = None, /, *, route: str | None = None, **fields: Unpack[TaskFields]
    ) -> Previewed:
        """Say where the task would go, and why. No LLM is asked, and nothing is remembered."""
        outgoing = prepare(task, route, fields)
        return self._routing.preview(outgoing.task, outgoing.task_id, outgoing.route)

    def call(
        self, text: str, /, *, route: str | None = None, conversation: str | None = None
    ) -> Any:
        """Route the text, call the chosen function with it, and return what that returns.

        If the route splits the text, return a list with the answer to each request. Raises
        `NotFound` if no agent fits, or `Refused` if the task needs a reviewer, and then has called
        nothing.
        """
        decision, requests = self._route(prepare(text, route, {"conversation": conversation}))
        if not requests:
            return self._call_for(decision, text, conversation)()
        children = (prepare(each, route, {"conversation": conversation}) for each in requests)
        calls = [
            self._call_for(self._route(child, is_child=True)[0], request, conversation)
            for child, request in zip(children, requests, strict=True)
        ]
        return [call() for call in calls]

    def _call_for(
        self, decision: Decision, text: str, conversation: str | None
    ) -> Callable[[], Any]:
        """Return a call of the chosen function, with the arguments that `serve` would give it."""
        if decision.held:
            why = hold_in_words(decision.held, decision.selected_agent)
            raise Refused(f"the task needs a reviewer, because {why}; use `route`, and ask one")
        if decision.selected_agent is None:
            raise NotFound(decision.reasoning)
        if decision.selected_agent not in self._functions:
            raise Refused(f"{decision.selected_agent} is not a function; use `route`, and call it")
        function, task_id = self._functions[decision.selected_agent], decision.task_id
        message = {
            "parts": [{"text": text}],
            "contextId": conversation or task_id,
            "messageId": task_id,
        }
        return partial(function, text, **Function(function).extras_from(message))

    def replied(self, conversation: str, text: str = "", *, asks: bool = False) -> None:
        """Record the agent's reply to a conversation's latest turn. `asks`: it is a question."""
        self._routing.replied(conversation, text, asks)

    def learn(
        self, examples: Examples, *, text_column: str = "text", agent_column: str = "agent"
    ) -> int:
        """Learn from pairs of a text and its agent, or from a CSV, xlsx or JSON Lines file.

        Return how many were new. A bad row raises `InvalidInput`, and then none is learned.
        """
        reader = LabelledReader(self._registry.agents, text_column, agent_column)
        return self._routing.learn(reader.examples(examples))

    def evaluate(
        self,
        cases: str | Path,
        *,
        route: str = DEFAULT_ROUTE,
        text_column: str = "text",
        agent_column: str = "agent",
    ) -> evaluation.Evaluation:
        """Measure routing on a file of labelled tasks, as `routebook eval` does.

        What the Router has learned counts. No LLM is asked, and nothing is remembered.
        """
        check_route(self._registry, route)
        labelled = LabelledReader(self._registry.agents, text_column, agent_column).cases(cases)
        trial = LocalRouting(evaluation.showing_near_ties(self._registry, route), logger.warning)
        trial.matcher = self._routing.matcher
        return evaluation.evaluate(trial, route, labelled)[0]

    def close(self) -> None:
        """Close the connections to the LLM, if there are any."""
        self._routing.matcher.close()
        llm, self._llm = self._llm, None
        if llm:
            loop, tiebreaker = llm
            loop.run(tiebreaker.close())
            loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask_llm(self, question: NeedsVerdict, task: Task, route: str) -> "LlmAnswer":
        from routebook.client.llm.tiebreaker import LlmTiebreaker

        with self._opening:
            loop, tiebreaker = self._llm = self._llm or (LoopThread(), LlmTiebreaker())
        registry = self._registry
        turns = self._routing.earlier_turns(task, route)
        return loop.run(tiebreaker.ask(question, task, registry.routes[route], registry, 0, turns))
