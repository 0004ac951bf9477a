"""What the coordinator and `Router` share about fitting a matcher: inputs, pace and downloads."""

from collections.abc import Callable, Mapping

from routebook.matching.examples import Example
from routebook.matching.models import Progress
from routebook.routing.examples import ExampleIndex, SetReader, matcher_inputs
from routebook.routing.registry import Registry
from routebook.schemas.agents import Agent
from routebook.schemas.limits import MIB

Notify = Callable[[str], None]  # takes a line for the operator

TEXTS_AT_ONCE = 64  # texts embedded between two reports of progress

_SHORTEST_PAUSE_S = 2.0
_PAUSE_IN_FITS = 9  # a multiple of the fit's time: refits take a tenth of a core
_REPORTED_BYTES = 5 * MIB


def inputs_of(
    registry: Registry,
    index: ExampleIndex,
    read: SetReader,
    vectors: Mapping[str, Mapping[str, bytes]],
) -> tuple[list[Agent], list[Example]]:
    """Return the agents and the examples for a `Matcher`. `vectors` is by text."""
    agents, rows = matcher_inputs(registry, index, read)
    return agents, [Example(text, name, kind, vectors.get(text, {})) for text, name, kind in rows]


def pause_after(fit_s: float) -> float:
    """Return how long to collect the LLM's new choices, after a fit that took `fit_s`."""
    return max(_SHORTEST_PAUSE_S, _PAUSE_IN_FITS * fit_s)


def download_reporter(notify: Notify) -> Progress:
    """Return a progress callback that gives a line for each fifth of a large file."""
    reported: dict[str, int] = {}

    def report(label: str, done_bytes: int, total_bytes: int | None) -> None:
        if total_bytes and total_bytes >= _REPORTED_BYTES:
            fifths = 5 * done_bytes // total_bytes
            if reported.get(label) != fifths:
                reported[label] = fifths
                notify(f"fetching {label}: {20 * fifths}% of {total_bytes // MIB} MiB")

    return report
