"""The ways in which a call fails, sorted by what they say about whether the agent acted."""

import re
import time
from email.utils import mktime_tz, parsedate_tz
from typing import Any

INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL = -32603
TASK_NOT_FOUND = -32001
UNSUPPORTED = -32004
WRONG_VERSION = -32009

# HTTP+JSON names the errors that JSON-RPC numbers.
_NUMBERS = {
    "INVALID_ARGUMENT": INVALID_PARAMS,
    "INVALID_PARAMS": INVALID_PARAMS,
    "TASK_NOT_FOUND": TASK_NOT_FOUND,
    "UNSUPPORTED_OPERATION": UNSUPPORTED,
    "VERSION_NOT_SUPPORTED": WRONG_VERSION,
    "INTERNAL": INTERNAL,
}
_THROTTLING_STATUSES = (429, 503, 529)
# A2A has no code for throttling, so agents say it in words.
_speaks_of_throttling = re.compile(
    r"(?i)\bthrottl(ed|ing)|rate[ _-]?limit(ed|error|exc|[ _](exceeded|reached|error)|\W*$)"
    r"|rate exceeded|too ?many ?requests|resource[ _]exhausted"
).search


class CallError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class NotRun(CallError):
    """The agent cannot have acted on this call."""


class Unreached(NotRun):
    """No connection could be made."""


class NotSent(NotRun):
    """The caller's gate was shut when the call was about to leave."""


class Throttled(NotRun):
    """The same call may work later."""

    def __init__(self, code: str, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(code, message)
        self.retry_after_s = retry_after_s


class PermanentError(NotRun):
    """The same call will not work until somebody mends something."""


class NoEndpoint(PermanentError):
    """Nothing at this path takes A2A calls."""


class WrongDialect(PermanentError):
    """The endpoint does not know the method, or this version of it."""


class AmbiguousError(CallError):
    """The agent may have acted, and its answer did not arrive."""


class Failure(CallError):
    """The agent answered, and the answer cannot be a success."""


class AgentError(Failure):
    def __init__(self, number: int, message: str) -> None:
        super().__init__("agent_error", f"the agent answered with error {number}: {message}")
        self.number = number


def trouble_in(status: int, document: object, retry_after: str | None, address: str) -> CallError:
    """What a reply with no result means. `document` is its JSON, if it has any."""
    error = document.get("error") if isinstance(document, dict) else None
    if not isinstance(error, dict):
        error = {"message": error}
    words, number = _words(error), _number(error)
    said = f"{address} answered HTTP {status}" + (f" ({words})" if words else "")
    if status in (502, 504):
        return AmbiguousError("gateway_error", said)
    if status in _THROTTLING_STATUSES:
        return Throttled("throttled", said, _seconds(retry_after))
    if error.get("code") in _THROTTLING_STATUSES or _speaks_of_throttling(words):
        return Throttled("throttled", f"the agent said: {words}", _seconds(retry_after))
    if number in (METHOD_NOT_FOUND, INVALID_REQUEST, WRONG_VERSION):
        return WrongDialect(
            "wrong_protocol", f"{address} takes the call in no A2A version from 0.2 on ({words})"
        )
    if number is not None or (status < 300 and words):
        return AgentError(INTERNAL if number is None else number, words)
    if status in (404, 405, 501):
        return NoEndpoint("no_endpoint", f"{said}; check the path in the agent's url and card")
    if 400 <= status < 500 and status != 408:
        return PermanentError("refused", said)
    if status < 300:
        return AmbiguousError("bad_answer", f"{address} answered with something that is not A2A")
    return AmbiguousError("http_error", said)


def _words(error: dict[str, Any]) -> str:
    details = error.get("data")
    if isinstance(details, dict):
        details = details.get("message") or details.get("error") or details.get("type")
    texts = [text for text in (error.get("message"), details) if isinstance(text, str) and text]
    return ": ".join(dict.fromkeys(texts))


def _number(error: dict[str, Any]) -> int | None:
    code, details = error.get("code"), error.get("details")
    if type(code) is int and not 400 <= code < 600:
        return code
    infos = details if isinstance(details, list) else []
    names = [info.get("reason") for info in infos if isinstance(info, dict)]
    for name in (*names, error.get("status")):
        if isinstance(name, str) and name in _NUMBERS:
            return _NUMBERS[name]
    return None


def _seconds(retry_after: str | None) -> float | None:
    if not retry_after:
        return None
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        return float(retry_after)
    try:
        date = parsedate_tz(retry_after)
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None
