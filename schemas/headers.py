"""The headers that travel with a task: from its publisher, through NATS, to its agent."""

import hashlib
import re
from collections.abc import Mapping
from functools import lru_cache

VIA = "routebook-via"  # the Routebooks that have sent the task on, with commas between
_CARRIED = ("traceparent", "tracestate", VIA)  # the first two are W3C trace context

_is_header_value = re.compile(r"[ -~]{1,512}").fullmatch


def carried(headers: Mapping[str, str] | None) -> dict[str, str]:
    if not headers:
        return {}
    found = {name.lower(): value for name, value in headers.items()}
    return {name: found[name] for name in _CARRIED if _is_header_value(found.get(name, ""))}


@lru_cache(8)
def identity_of(public_key: str) -> str:
    """What one Routebook is called in `VIA`, and in its card."""
    return hashlib.sha256(public_key.encode()).hexdigest()[:12]
