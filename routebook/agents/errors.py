"""The ways in which a call to an agent fails, sorted by whether the agent may have acted.

Only a status or an error code proves that the agent did not act. An error's wording never does: an
agent that has done its work may go on to quote its own LLM's "429 rate limit exceeded".
"""

import re
import time
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from routebook.schemas.errors import RoutebookError

INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL = -32603
TASK_NOT_FOUND = -32001
UNSUPPORTED = -32004
EXTENSION_REQUIRED = -32008
WRONG_VERSION = -32009
SESSION_BUSY = -32054  # AWS AgentCore's, with HTTP 409: the session is starting or stopping

# HTTP+JSON names the errors that JSON-RPC numbers.
_NUMBERS = {
    "INVALID_ARGUMENT": INVALID_PARAMS,
    "INVALID_PARAMS": INVALID_PARAMS,
    "TASK_NOT_FOUND": TASK_NOT_FOUND,
    "UNSUPPORTED_OPERATION": UNSUPPORTED,
    "EXTENSION_SUPPORT_REQUIRED": EXTENSION_REQUIRED,
    "VERSION_NOT_SUPPORTED": WRONG_VERSION,
    "INTERNAL": INTERNAL,
}
GATEWAY_STATUSES = (502, 503, 504)
_MAY_HAVE_RUN = (408, 424, 499)  # 4xx statuses that a proxy gives after forwarding a call


class CardProblem(RoutebookError):
    """A card cannot be read. `down` is true if the agent cannot be reached."""

    def __init__(self, message: str, *, down: bool = False) -> None:
        super().__init__(message)
        self.down = down


class CallError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class NotRun(CallError):
    """There is proof that the agent did not act on this call."""


class Unreached(NotRun):
    """No connection could be made."""


class NotSent(NotRun):
    """The caller's `may_send` said no when the call was about to leave."""


class Throttled(NotRun):
    """The same call may work later."""

    def __init__(self, code: str, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(code, message)
        self.retry_after_s = retry_after_s


class PermanentError(NotRun):
    """The same call will not work until somebody fixes something."""


class NoEndpoint(PermanentError):
    """Nothing at this path takes A2A calls."""


class WrongDialect(PermanentError):
    """The endpoint does not know the method, or this version of it."""


class AmbiguousError(CallError):
    """The agent may have acted, and its answer did not arrive."""


class Failure(CallError):
    """The agent answered, and the answer cannot be a success."""


class AgentError(Failure):
    """The agent answered with an A2A error, whose JSON-RPC code is `number`."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__("agent_error", f"the agent answered with error {number}: {message}")
        self.number = number


def error_in(status: int, document: object, retry_after: str | None, address: str) -> CallError:
    """Classify a reply that has no result. `document` is its JSON, if it has any."""
    error = document.get("error") if isinstance(document, dict) else None
    if not isinstance(error, dict):
        error = {"message": error}
    text, number = _text(error), _number(error)
    summary = f"{address} answered HTTP {status}" + (f" ({text})" if text else "")
    if status == 429 or (status == 503 and retry_after) or (status, number) == (409, SESSION_BUSY):
        return Throttled("throttled", summary, _seconds(retry_after))
    if status in GATEWAY_STATUSES:
        return AmbiguousError("gateway_error", summary)
    if number in (METHOD_NOT_FOUND, INVALID_REQUEST, WRONG_VERSION):
        return WrongDialect(
            "wrong_protocol", f"{address} takes the call in no A2A version from 0.2 on ({text})"
        )
    host_error = number is None or (status == 404 and number not in _NUMBERS.values())
    if status in (404, 405, 501) and host_error:
        return NoEndpoint("no_endpoint", f"{summary}; check the path in the agent's url and card")
    if number is not None or (text and (status < 300 or status == 500)):
        return AgentError(INTERNAL if number is None else number, text)
    if 400 <= status < 500 and status not in _MAY_HAVE_RUN:
        return PermanentError("refused", summary)
    if status < 300:
        return AmbiguousError("bad_answer", f"{address} answered with something that is not A2A")
    return AmbiguousError("http_error", summary)


def _text(error: dict[str, Any]) -> str:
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
