"""The part of a message that gives a conversation's new agent the earlier turns."""

import msgspec

from routebook.agents.shapes import Json
from routebook.client.llm.prompt import clip
from routebook.schemas.limits import HANDOFF_CHARS
from routebook.schemas.turns import Turn

_HEADING = "\n\nFor context only, the earlier turns of this conversation, oldest first:"


def handoff_part(turns: list[Turn]) -> Json:
    """Return a text part with one line of JSON for each turn, so that no text can forge a turn."""
    lines = (
        msgspec.json.encode(
            {
                "user": clip(turn.text, HANDOFF_CHARS),
                "agent": turn.agent,
                "reply": clip(turn.reply, HANDOFF_CHARS),
            }
        ).decode()
        for turn in turns
    )
    return {"text": "\n".join([_HEADING, *lines]), "metadata": {"routebook": "earlier_turns"}}
