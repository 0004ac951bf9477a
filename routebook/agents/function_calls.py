"""Calls a user's function of any kind, and turns what it returns or yields into A2A parts."""

import asyncio
import base64
import inspect
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from routebook.agents.shapes import Json, texts
from routebook.schemas.errors import InvalidInput
from routebook.schemas.free_json import decode_exactly, encode_exactly

# A function gets each of these for which it has a parameter, after the text.
_EXTRAS = {
    "parts": "parts",
    "metadata": "metadata",
    "conversation": "contextId",
    "message_id": "messageId",
}

Emit = Callable[[list[Json]], object]


class Function:
    """A plain or async function, or a generator of either kind, whose first argument is text."""

    def __init__(self, function: Callable[..., object]) -> None:
        if not callable(function):
            raise InvalidInput(f"serve needs a function, and got a {type(function).__name__}")
        self._function, self._extras = function, _extras_of(function)
        self._is_async = inspect.iscoroutinefunction(function)
        self._is_async |= inspect.isasyncgenfunction(function)

    def extras_from(self, message: Json) -> Json:
        """Return the arguments that the function takes after the text."""
        return {name: message.get(_EXTRAS[name], {}) for name in self._extras}

    async def call(self, message: Json, emit: Emit) -> None:
        """Call the function for one message, and pass each value's parts to `emit`."""
        text = "\n".join(texts(message["parts"]))
        extras = self.extras_from(message)
        if self._is_async:
            value = self._function(text, **extras)
        else:
            value = await _in_own_thread(lambda: self._function(text, **extras), emit)
        if inspect.isawaitable(value):
            value = await value
        if isinstance(value, AsyncIterator):
            try:
                async for chunk in value:
                    emit(_parts_of(chunk, end="\n"))
                    await asyncio.sleep(0)  # a generator that never waits must not hold the loop
            finally:
                if isinstance(value, AsyncGenerator):
                    await value.aclose()
        elif isinstance(value, Iterator):
            await _in_own_thread(lambda: value, emit)
        else:
            emit(_parts_of(value))


def describe(function: Callable[..., object]) -> tuple[str, str]:
    """Return the function's name, and the first paragraph of its docstring."""
    name = str(getattr(function, "__name__", "agent")).strip("<>")
    docstring = inspect.getdoc(function) if inspect.isroutine(function) else None
    return name, (docstring or "").partition("\n\n")[0]


def _extras_of(function: Callable[..., object]) -> list[str]:
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return []
    extras = [name for name in list(signature.parameters)[1:] if name in _EXTRAS]
    try:
        signature.bind("", **dict.fromkeys(extras))
    except TypeError as error:
        raise InvalidInput(
            f"Routebook cannot call this function ({error}); it must take the task's text first, "
            f"and may also take {', '.join(_EXTRAS)}"
        ) from None
    return extras


async def _in_own_thread(call: Callable[[], object], emit: Emit) -> object:
    """Return the call's value. If that is an iterator, emit its items and return None.

    A pool would make calls wait for each other, and its threads would delay the program's exit.
    """
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[tuple[object, BaseException | None]] = loop.create_future()
    emitted = threading.Semaphore(0)

    def hand_over(parts: list[Json]) -> None:
        try:
            if not outcome.done():
                emit(parts)
        except Exception as error:
            settle(None, error)
        emitted.release()

    def settle(value: object, error: BaseException | None) -> None:
        if not outcome.done():
            outcome.set_result((value, error))

    def run() -> object:
        if not isinstance(value := call(), Iterator):
            return value
        try:
            for chunk in value:
                loop.call_soon_threadsafe(hand_over, _parts_of(chunk, end="\n"))
                emitted.acquire()
                if outcome.done():  # canceled, or too large
                    break
        finally:
            if isinstance(value, Generator):
                value.close()
        return None

    def run_and_settle() -> None:
        value, error = None, None
        try:
            value = run()
        except BaseException as raised:
            error = raised
        with suppress(RuntimeError):  # the server has stopped, and its loop is closed
            loop.call_soon_threadsafe(settle, value, error)

    threading.Thread(target=run_and_settle, name="routebook-function", daemon=True).start()
    value, error = await outcome
    if error:
        raise error
    return value


def _parts_of(value: object, end: str = "") -> list[Json]:
    """Convert a value to parts: text, a file for bytes, or else both data and its JSON text."""
    if isinstance(value, bytes | bytearray | memoryview):
        return [{"raw": base64.b64encode(value).decode(), "mediaType": "application/octet-stream"}]
    # Through JSON, so that later changes to the value do not change the answer.
    encoded = encode_exactly(msgspec.to_builtins(value, str_keys=True, enc_hook=_as_builtin))
    data = decode_exactly(encoded)
    if data is None or data == "":
        return []
    return (
        [{"text": data}]
        if type(data) is str
        else [{"text": encoded.decode() + end}, {"data": data}]
    )


def _as_builtin(value: Any) -> object:
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):  # numpy
        return value.tolist()
    if isinstance(value, str):  # a subclass
        return str.__str__(value)
    raise InvalidInput(
        f"the function returned a {type(value).__name__}; "
        "return text, bytes, a dataclass, a pydantic model or anything that JSON can hold"
    )
