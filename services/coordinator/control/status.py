"""The answer to `status`."""

from typing import Literal

from routebook.broker.streams import stored_bytes
from routebook.schemas.clock import now_ms
from routebook.schemas.control import AgentStatus, SystemStatus
from routebook.schemas.events import Fault
from routebook.schemas.rules import ONE
from routebook.services.coordinator.inputs.card_watcher import CardWatcher
from routebook.services.coordinator.leader import Leader

_FAULTS: dict[Fault, str] = {
    "agent_error": "it fails or loses its tasks, or answers with an error",
    "bad_answer": "its replies are not A2A",
    "connection_lost": "the connection breaks",
    "credentials": "its secret cannot be read",
    "forbidden": "it answers HTTP 403",
    "gateway_error": "it, or a proxy, answers HTTP 502, 503 or 504",
    "http_error": "it answers with an HTTP error, such as 500",
    "no_endpoint": "nothing at its path takes A2A calls",
    "redirected": "it redirects to another origin",
    "refused": "it answers with a 4xx status, such as 400",
    "throttled": "it asks to be called later",
    "timeout": "it does not answer within its timeout",
    "tls": "the TLS handshake fails",
    "unauthorized": "it answers HTTP 401",
    "wrong_protocol": "it takes the call in no known version of A2A",
}


async def system_status(
    leader: Leader, cards: CardWatcher, matcher: str, accepting: bool
) -> SystemStatus:
    bus, state = leader.bus, leader.state
    size_bytes = await stored_bytes(bus)
    tasks_end = await bus.last_sequence(bus.names.task_stream)
    lifecycle = leader.machine.lifecycle
    oldest_held = next(lifecycle.held.after(0), None)
    return SystemStatus(
        namespace=state.namespace,
        leader=state.leader,
        position=leader.log.chain.position,
        revision=state.registry.revision,
        matcher=matcher,
        dispatchers=len(state.dispatchers),
        unread_tasks=max(0, tasks_end - state.tasks_read),
        open_tasks=len(state.tasks),
        decisions=state.decisions - state.decision_numbers_skipped,
        finished=dict(state.finished),
        agents=[agent_status(leader, cards, name) for name in state.registry.sorted_names],
        stored_bytes=size_bytes,
        accepting=accepting,
        held_tasks=lifecycle.held.count(),
        oldest_held_ms=lifecycle.monotonic - oldest_held.held_at if oldest_held else 0,
        reviews=dict(state.reviews),
    )


def agent_status(leader: Leader, cards: CardWatcher, name: str) -> AgentStatus:
    state, lifecycle = leader.state, leader.machine.lifecycle
    agent, queue = state.registry.agents[name], lifecycle.queues[name]
    card_state: Literal["up", "no_card"] = "up" if agent.card else "no_card"
    now = now_ms()
    oldest = min((state.tasks[task_id].received_at for task_id in queue.heads()), default=now)
    problem = str(cards.problems[name]) if name in cards.problems else None
    if fault := state.faults.get(name):
        problem = f"its calls keep failing: {_FAULTS[fault]} ({fault})"
    return AgentStatus(
        name=name,
        url=agent.url,
        state=state.outage(name) or card_state,
        queued=len(queue),
        in_flight=lifecycle.in_flight.counts[name],
        concurrency=agent.concurrency,
        oldest_queued_ms=max(0, now - oldest),
        history=state.history.rate(name) / ONE,
        problem=problem,
    )
