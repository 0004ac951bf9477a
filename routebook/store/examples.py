"""The example stream: the texts of examples and their vectors, which can be overwritten.

A set's texts are stored in numbered parts, so storing one again is harmless. Its vectors are a
cache, and any of them may be missing.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

import msgspec

from routebook.broker.bus import Bus, NoStream, Stored
from routebook.broker.consumer import scan
from routebook.routing.examples import SetKey, configured_keys, with_examples
from routebook.routing.registry import Registry
from routebook.schemas.agents import Agent
from routebook.schemas.examples import ExampleSet
from routebook.schemas.limits import KIB
from routebook.schemas.subjects import key_of
from routebook.store.wiping import wipe_subject

Vectors = dict[str, bytes]  # of one text, by model
StoredSets = dict[SetKey, tuple[ExampleSet, dict[int, Vectors]]]  # vectors by the text's index

_PART_BYTES = 512 * KIB
_VECTORS = "vectors"
_FEW_SETS = 500  # up to this many are quicker to fetch one by one than to scan for

_decode_set = msgspec.json.Decoder(ExampleSet).decode
_decode_vectors = msgspec.msgpack.Decoder(dict[int, Vectors]).decode


@dataclass
class _SetParts:
    parts: dict[int, bytes] = field(default_factory=dict)
    vectors: dict[int, Vectors] = field(default_factory=dict)  # by the text's index in the set


def place_of(key: SetKey) -> str:
    """Return the two tokens that name a set in its subjects."""
    return f"{key.kind}.{key_of(key.name)}"


async def put_set(bus: Bus, key: SetKey, examples: ExampleSet) -> None:
    data = examples.encode()
    for number, start in enumerate(range(0, len(data), _PART_BYTES)):
        subject = bus.names.examples(f"{place_of(key)}.{number}")
        await bus.publish(subject, data[start : start + _PART_BYTES])


async def put_vectors(bus: Bus, key: SetKey, vectors: dict[int, Vectors]) -> None:
    subject = bus.names.examples(f"{place_of(key)}.{_VECTORS}")
    await bus.publish(subject, msgspec.msgpack.encode(vectors))


async def wipe_set(bus: Bus, place: str) -> None:
    await wipe_subject(bus, bus.names.example_stream, bus.names.examples(f"{place}.*"))


async def stored_places(bus: Bus) -> set[str]:
    query = {"subjects_filter": bus.names.examples("*.*.*")}
    info = await bus.api(f"STREAM.INFO.{bus.names.example_stream}", query)
    return {_split(subject)[0] for subject in info["state"].get("subjects", ())}


async def read_sets(bus: Bus, keys: Collection[SetKey]) -> StoredSets:
    """Return those of the sets that are stored whole, each with the vectors that it has."""
    wanted, found = {place_of(key): key for key in keys}, defaultdict[SetKey, _SetParts](_SetParts)
    with suppress(NoStream):
        async with aclosing(_messages(bus, wanted)) as messages:
            async for message in messages:
                place, part = _split(message.subject)
                with suppress(KeyError, ValueError):  # another set's message, or a foreign one
                    if part == _VECTORS:
                        found[wanted[place]].vectors |= _decode_vectors(message.data)
                    else:
                        found[wanted[place]].parts.setdefault(int(part), message.data)
    sets = {}
    for key, each in found.items():
        with suppress(ValueError, RecursionError):
            examples = _decode_set(b"".join(data for _, data in sorted(each.parts.items())))
            if key.kind == "task" or examples.digest() == key.name:
                sets[key] = examples, each.vectors
    return sets


async def read_texts(bus: Bus, key: SetKey) -> ExampleSet | None:
    """Return a set without its vectors, or None if it is not stored whole."""
    stream, place, parts = bus.names.example_stream, place_of(key), list[bytes]()
    with suppress(NoStream, ValueError, RecursionError):
        while part := await bus.get(stream, 1, bus.names.examples(f"{place}.{len(parts)}")):
            parts.append(part.data)
        if (examples := _decode_set(b"".join(parts))).digest() == key.name:
            return examples
    return None


async def configured_agents(bus: Bus, registry: Registry) -> list[Agent]:
    """Return the registry's agents with the text of their `examples`, as a file would have it."""
    sets = await read_sets(bus, configured_keys(registry))
    return with_examples(registry, {key: examples for key, (examples, _) in sets.items()}.get)


async def _messages(bus: Bus, places: Collection[str]) -> AsyncGenerator[Stored, None]:
    stream = bus.names.example_stream
    if len(places) > _FEW_SETS:
        async with aclosing(scan(bus, stream, subject=bus.names.examples("*.*.*"))) as pages:
            async for page in pages:
                for stored in page:
                    yield stored
        return
    for place in places:
        sequence, subject = 0, bus.names.examples(f"{place}.*")
        while message := await bus.get(stream, sequence + 1, subject):
            sequence = message.sequence
            yield message


def _split(subject: str) -> tuple[str, str]:
    *_, kind, name, part = subject.split(".")
    return f"{kind}.{name}", part
