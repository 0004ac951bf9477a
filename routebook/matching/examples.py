"""Labelled tasks that the matcher learns from."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import count
from typing import Literal, NamedTuple
from zlib import crc32

Source = Literal[
    "imported",  # a row of a file of past tasks
    "person",  # feedback on one task, or a reviewer's choice
    "llm",  # the LLM's choice for a task that the matcher was unsure of
    "sample",  # the LLM's choice for a randomly drawn task that the matcher was sure of
]


class Example(NamedTuple):
    text: str
    agent: str | None  # None: no agent fits
    source: Source = "imported"
    vectors: Mapping[str, bytes] = {}  # from `Models.embed`; the missing ones are computed


MAX_EXAMPLES = 9_000  # that are learned from: time grows with the cube of their number

_RANK = {"llm": 0, "sample": 0, "imported": 1, "person": 2}


def select_examples(examples: Iterable[Example], agents: Container[str]) -> list[Example]:
    """Return one example for each text, and at most `MAX_EXAMPLES`, in a fixed order.

    For one text, a person's label outranks an LLM's, and then a later label an earlier one.
    Past the limit, agents take turns, so that a rare one keeps all of its examples.
    """
    by_text: dict[str, Example] = {}
    for example in examples:
        if example.agent is None or example.agent in agents:
            key = " ".join(example.text.casefold().split())
            if _RANK[example.source] >= _RANK[by_text.get(key, example).source]:
                by_text.pop(key, None)
                by_text[key] = example
    newest_first = sorted(by_text.values(), key=lambda one: one.source == "person")[::-1]
    counters: dict[str | None, Iterator[int]] = defaultdict(count)
    kept = sorted(newest_first, key=lambda one: next(counters[one.agent]))[:MAX_EXAMPLES]
    return sorted(kept, key=lambda one: crc32(one.text.encode(errors="ignore")))
