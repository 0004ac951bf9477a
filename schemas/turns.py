"""The finished turns of a conversation, which the LLM and a new agent may be shown."""

from msgspec import Struct


class PastTurn(Struct, frozen=True, array_like=True, gc=False):
    """Where the text and the answer of a finished turn are."""

    route: str
    agent: str
    task_sequence: int
    result_sequence: int
    trust_domain: str | None = None  # in which it ran


class Turn(Struct, frozen=True):
    """What was said in a finished turn."""

    text: str
    agent: str
    reply: str
