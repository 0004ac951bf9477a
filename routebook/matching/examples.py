"""Labelled tasks that the matcher learns from."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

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
