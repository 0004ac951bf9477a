"""Alters a log, carelessly or carefully."""

import io
import json

import msgspec

from routebook.store.audit_file import AuditWriter
from routebook.store.batches import Chain
from routebook.store.merkle import BatchLeaves, Frontier
from routebook.store.signatures import sign_log, signed_event


def batches_in(path):
    return [line for line in path.read_bytes().split(b"\n") if line.startswith(b'{"position"')]


def dump(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def find(batches, kind, task=None):
    """The first such event: its position, its batch and itself."""
    for position, batch in enumerate(map(json.loads, batches), 1):
        for event in batch["events"]:
            if event["type"] == kind and task in (None, event.get("task")):
                return position, batch, event
    raise LookupError(kind)


def edited(batches, kind, task, change):
    """`change(event, events)` edits in place. Also returns the position of the edit."""
    position, batch, event = find(batches, kind, task)
    change(event, batch["events"])
    return [*batches[: position - 1], dump(batch), *batches[position:]], position


def rechained(batches, keys=None):
    """Given the coordinator's keys, it signs again too."""
    forged, chain, tree, secret_check = [], Chain(), Frontier(), ""
    for batch in map(json.loads, batches):
        batch |= {"position": chain.position + 1, "previous": chain.head}
        for event in batch["events"] if keys else ():
            if event["type"] == "LogOpened":
                namespace, secret_check = event["namespace"], event["secret_check"]
            if "public_key" in event:
                key = keys.signing_key(event["public_key"])
            if event["type"] == "Signed":
                signed = signed_event(event["at"], sign_log(key, namespace, chain, tree))
                event |= msgspec.to_builtins(signed)
        forged.append(dump(batch))
        chain.advance(forged[-1])
        tree.extend(BatchLeaves(forged[-1], secret_check).hashes())
    return forged


def sealed(batches, namespace):
    writer = AuditWriter(file := io.BytesIO(), namespace, with_content=False)
    writer.add_batches(batches)
    writer.finish()
    return file.getvalue()
