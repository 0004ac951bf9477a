"""How equal agents share their tasks: by `share` where it is set, and else by free capacity.

Agents are equal for a task if all their scores but the success rate are the same. This is a part
of `decide`, so it is pure, and reads the load from the folded state.
"""

from hashlib import blake2b
from typing import Literal

from routebook.routing.history import NO_OUTCOMES
from routebook.routing.state import State
from routebook.schemas.choices import Scores
from routebook.schemas.rules import ONE

# Logged decisions depend on these: a change needs a new rules version (versions.py).
_ASSUMED_SUCCESSES = 4 * ONE  # so that a new agent counts as reliable
_RELIABILITY_MARGIN = 1_500  # an agent further below the most reliable one gets no part of the load
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # as a fraction of 2**64


def pseudo_random(task_id: str, purpose: bytes = b"") -> int:
    """Return a number that is as good as random, and that replay can recompute."""
    return int.from_bytes(blake2b(task_id.encode(), digest_size=8, person=purpose).digest())


def are_equal(one: Scores, other: Scores) -> bool:
    return (
        one.capability_fit == other.capability_fit
        and one.cost_fit == other.cost_fit
        and one.latency_fit == other.latency_fit
        and one.trust_compatibility == other.trust_compatibility
    )


def pick_among_equals(
    state: State, task_id: str, equals: set[str]
) -> tuple[str, Literal["share", "load"]]:
    """Return the agent that gets the task, and the rule that chose it."""
    agents, draw = state.registry.agents, pseudo_random(task_id, b"sharing")
    with_share = (name for name in state.registry.with_share if name in equals)
    shares = {name: agents[name].share or 0 for name in sorted(with_share)}
    others = sorted(equals.difference(shares))
    if total := sum(shares.values()):
        # Multiples of the golden ratio spread more evenly than random numbers do. Without a log
        # there is no count of decisions, and the task's id stands in for it.
        fraction = (state.decisions or draw) * _GOLDEN_RATIO % 2**64
        point = fraction * (max(total, ONE) if others else total) >> 64
        for name, share in shares.items():
            if (point := point - share) < 0:
                return name, "share"
    freest = _least_loaded(state, most_reliable(state, others or sorted(equals)))
    return freest[draw % len(freest)], "share" if shares and len(others) == 1 else "load"


def _least_loaded(state: State, names: list[str]) -> list[str]:
    """Return the agents that use the smallest part of their `concurrency`."""
    agents, load = state.registry.agents, state.load
    used = [load[name] * ONE // agents[name].concurrency if name in load else 0 for name in names]
    lowest = min(used)
    return [name for name, part in zip(names, used, strict=True) if part == lowest]


def most_reliable(state: State, names: list[str]) -> list[str]:
    """Leave out the agents that fail clearly more often than the best one.

    The success rate in the scores would not do: it is low for an agent that is merely new.
    """
    records, rates = state.history.records, []
    for name in names:
        counts = records.get(name, NO_OUTCOMES)
        successes = counts.successes + _ASSUMED_SUCCESSES
        rates.append(successes * ONE // (counts.outcomes + _ASSUMED_SUCCESSES))
    lowest = max(rates) - _RELIABILITY_MARGIN
    return [name for name, rate in zip(names, rates, strict=True) if rate >= lowest]
