"""Tells a turn that asks for something from one that only states or answers something.

"The package never arrived" may answer billing's question, although it fits shipping. "Where is my
package?" does not. The cues are English, apart from the question mark.
"""

import re

_READ_CHARS = 2_000
_IMPERATIVES = (
    "add|book|buy|cancel|change|check|create|delete|explain|find|fix|get|give|help|list|look|make"
    "|open|order|pay|play|refund|rent|reserve|reset|schedule|search|send|set|show|tell|track"
    "|transfer|translate|update|write"
)
_OBJECTS = "me|my|us|our|an?|the|it|this|that|some|all|for|up|about"  # "order 1234" is a noun
_CUES = (
    r"[?\uff1f\u061f]",
    r"\b(can|could|would|will) (you|i|we)\b",
    r"^(what|where|when|why|how|who|which)('s| is| are| do| does| did| can| will| much| many)\b",
    rf"(^|[.!,:;] *|\b(please|also|now|then|first) )({_IMPERATIVES}) ({_OBJECTS})\b",
    r"\b(i|we)('d|'ll|'m| am| would| will| also| now| really){0,3} (need|want|like to|looking)\b",
    r"\b(by the way|never ?mind|something else|another (question|thing)|before that|unrelated)\b",
)
_find_cue = re.compile("|".join(_CUES), re.IGNORECASE).search


def makes_request(text: str) -> bool:
    return bool(_find_cue(text[:_READ_CHARS].strip().replace("\u2019", "'")))
