"""Counts and times what the log records.

The counts are plain numbers until a scrape, because prometheus_client's own counters take a lock
and look up their labels for each event.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, get_args

from prometheus_client.core import (
    CounterMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)

from routebook.routing.review import outcome_of
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.messages import HoldReason, Method, Status

_BOUNDS_MS = (5, 10, 25, 50, 100, 250, 500, 1e3, 2.5e3, 5e3, 1e4, 3e4, 6e4, 3e5, 9e5, 3.6e6)
_TOKEN_KINDS = [
    (by, direction) for by in ("tiebreaker", "strategy") for direction in ("input", "output")
]


class _Timing:
    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = name, meaning
        self._counts, self._total_ms = [0] * (len(_BOUNDS_MS) + 1), 0

    def add(self, ms: int) -> None:
        self._counts[bisect_left(_BOUNDS_MS, ms)] += 1
        self._total_ms += max(0, ms)  # two machines' clocks may differ

    def metric(self) -> Metric:
        bounds = [*(str(ms / 1000) for ms in _BOUNDS_MS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._meaning, buckets, self._total_ms / 1000)


class MetricsProjection:
    """The counters and histograms. Labels are codes and configured names, never a task's text."""

    def __init__(self) -> None:
        self._plain = Counter[str]()
        self._received = Counter[str]()
        self._methods = Counter[str]()
        self._statuses = Counter[str]()
        self._holds = Counter[str]()
        self._reviews = Counter[tuple[str, str]]()
        self._tokens = Counter[tuple[str, str]]()
        self._agent_statuses = Counter[tuple[str, str]]()
        self._agent_calls, self._agent_ms = Counter[str](), Counter[str]()
        self._routing = _Timing("routebook_routing_seconds", "From stored to first decided.")
        self._waiting = _Timing("routebook_wait_seconds", "From stored to first dispatched.")
        self._duration = _Timing("routebook_task_seconds", "From stored to finished.")

    def count(self, state: State, event: events.Event) -> None:
        """Count an event. `state` is the state before the event."""
        match event:
            case events.Received(request=request):
                self._received[request.route if request else ""] += 1
            case events.Decided():
                self._decided(state, event)
            case events.Dispatched():
                if not (task := state.tasks[event.task]).ticket:
                    self._waiting.add(event.at - task.received_at)
            case events.Finished():
                self._finished(state, event)
            case events.Duplicated():
                self._plain["duplicates"] += 1
            case events.LeaderChanged() if state.leader:
                self._plain["failovers"] += 1
            case events.DispatcherLeft(lapsed=True):
                self._plain["dispatcher_lapses"] += 1

    def _decided(self, state: State, event: events.Decided) -> None:
        self._methods[event.choice.method] += 1
        if event.attempt == 1:
            self._routing.add(event.at - state.tasks[event.task].received_at)
        observed = event.observed
        if event.choice.held:
            self._holds[event.choice.held] += 1
        if observed.review and (hold := state.tasks[event.task].hold):
            reviewer = observed.review.by if observed.review.authenticated else ""
            self._reviews[reviewer, outcome_of(observed.review.agent, hold.agent)] += 1
        for by, answer in (("tiebreaker", observed.verdict), ("strategy", observed.advice)):
            if answer and answer.tokens:
                self._tokens[by, "input"] += answer.tokens.input
                self._tokens[by, "output"] += answer.tokens.output

    def _finished(self, state: State, event: events.Finished) -> None:
        task = state.tasks[event.task]
        self._statuses[event.status] += 1
        self._duration.add(event.at - task.received_at)
        if task.agent:
            self._agent_statuses[task.agent, event.status] += 1
            if task.holder:
                self._agent_calls[task.agent] += 1
                self._agent_ms[task.agent] += max(0, event.at - task.started_at)

    def metrics(self, state: State) -> Iterator[Metric]:
        """Yield the metrics.

        Series start at 0 where they can, or a rate would miss the first event.
        """
        agents = state.registry.agents
        routes = {route: self._received[route] for route in ("", *state.registry.routes)}
        yield _counter("tasks", "Tasks read. One that is not valid has no route.", "route", routes)
        methods = {method: self._methods[method] for method in get_args(Method)}
        yield _counter("decisions", "Decisions made.", "method", methods)
        holds = {reason: self._holds[reason] for reason in get_args(HoldReason)}
        yield _counter("holds", "Tasks held for a reviewer.", "reason", holds)
        yield _counter("reviews", "Held tasks decided.", "reviewer outcome", self._reviews)
        statuses = {status: self._statuses[status] for status in get_args(Status)}
        yield _counter("results", "Tasks ended.", "status", statuses)
        ended = {key: count for key, count in self._agent_statuses.items() if key[0] in agents}
        yield _counter("agent_results", "Tasks ended, by agent.", "agent status", ended)
        tokens = {kind: self._tokens[kind] for kind in _TOKEN_KINDS}
        yield _counter("llm_tokens", "Tokens spent on decisions.", "source direction", tokens)
        for name, meaning in (
            ("duplicates", "Messages under an id that was already used."),
            ("failovers", "Changes of leader, restarts included."),
            ("dispatcher_lapses", "Dispatchers that fell silent."),
        ):
            yield CounterMetricFamily(f"routebook_{name}", meaning, self._plain[name])
        yield from (timing.metric() for timing in (self._routing, self._waiting, self._duration))
        calls = SummaryMetricFamily(
            "routebook_agent_seconds", "From dispatched to finished.", labels=["agent"]
        )
        for name in agents:
            calls.add_metric([name], self._agent_calls[name], self._agent_ms[name] / 1000)
        yield calls


def _counter(name: str, meaning: str, labels: str, counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(f"routebook_{name}", meaning, labels=labels.split())
    for key, count in counts.items():
        family.add_metric([key] if isinstance(key, str) else key, count)
    return family
