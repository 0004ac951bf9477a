"""Verifies a Routebook audit file from its documented format alone (docs/log-format.md).

    python verify_audit.py audit.jsonl [checkpoint.json]

It needs only the `cryptography` package.
"""

import base64
import hashlib
import json
import sys
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey


def require(condition, position, problem):
    if not condition:
        sys.exit(f"position {position}: {problem}")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def is_signed(public_key, signature, statement):
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
        key.verify(bytes.fromhex(signature), statement.encode())
    except InvalidSignature:
        return False
    return True


def signs_head(public_key, namespace, signed):
    statement = f"routebook head {namespace} {signed['position']} {signed['head']}"
    return is_signed(public_key, signed["signature"], statement)


def digest_of(line, position):
    """A content line as (kind, sequence, task, digest)."""
    data = base64.b64decode(line.get("base64", "")) + line.get("text", "").encode()
    if line["content"] == "result":
        named = (json.loads(data).get("body_ref") or {}).get("sha256")
        held = sha256(line["body"].encode()) if "body" in line else None
        require(named == held, position, "a Result's body was altered")
    digest = hashlib.blake2b(data, key=bytes.fromhex(line["key"]), digest_size=32).hexdigest()
    return line["content"], line["sequence"], line["task"], digest


def digests_in(event):
    """The messages that an event vouches for, in the same form."""
    kinds = {"Received": "task", "Duplicated": "task", "Finished": "result"}
    if event["type"] in kinds:
        yield kinds[event["type"]], event["sequence"], event["task"], event["digest"]
    if event["type"] in ("ExamplesImported", "AgentRegistered"):
        yield "examples", 0, None, event.get("digest") or event["agent"].get("examples_digest")
    for answer in event.get("observed", {}).values():
        if note := answer.get("note"):
            yield "note", note["sequence"], event["task"], note["digest"]


class Log:
    def __init__(self):
        self.heads = [""]
        self.namespace = self.key = None
        self.signed_through = 0
        self.used, self.open, self.erased, self.digests = set(), set(), set(), set()

    def add(self, data):
        batch, position = json.loads(data), len(self.heads)
        require(batch["position"] == position, position, "a batch is out of place")
        require(batch["previous"] == self.heads[-1], position - 1, "the hash chain is broken")
        for event in batch["events"]:
            self.digests.update(digests_in(event))
            self.check(event, position)
        self.heads.append(sha256(data))

    def check(self, event, position):
        match event["type"]:
            case "LogOpened":
                require(self.key is None, position, "the log is opened twice")
                self.namespace, self.key = event["namespace"], event["public_key"]
            case "KeyRotated":
                statement = f"routebook key {self.namespace} {event['public_key']}"
                endorsed = is_signed(self.key, event["endorsement"], statement)
                require(endorsed, position, "a new key is not endorsed")
                self.key = event["public_key"]
            case "Signed":
                require(signs_head(self.key, self.namespace, event), position, "a bad signature")
                self.compare(event)
                self.signed_through = event["position"]
            case "Received" | "Adopted":
                require(event["task"] not in self.used, position, "an id is used twice")
                self.used.add(event["task"])
                if event["type"] == "Received":
                    self.open.add(event["task"])
            case "Finished":
                require(event["task"] in self.open, position, "a task that is not open finishes")
                self.open.remove(event["task"])
            case "Erased":
                self.erased.add(event["task"])

    def compare(self, signed):
        position = signed["position"]
        require(position < len(self.heads), len(self.heads), "the log was shortened")
        require(self.heads[position] == signed["head"], position, "the log was rewritten")


def verify(path, checkpoint_path=None):
    log, contents, total = Log(), set(), hashlib.sha256()
    with Path(path).open("rb") as file:
        total.update(line := file.readline())
        header = json.loads(line)
        require(header["routebook_audit"] == 1, 0, "an unknown format")
        while (line := file.readline()) and not line.startswith(b'{"end"'):
            total.update(line)
            if line.startswith(b'{"content"'):
                contents.add(digest_of(json.loads(line), len(log.heads)))
            elif line.startswith(b'{"examples"'):
                contents.add(("examples", 0, None, sha256(json.loads(line)["text"].encode())))
            else:
                log.add(line.removesuffix(b"\n"))
        last = len(log.heads) - 1
        end = f'{{"end":{last},"head":"{log.heads[-1]}","sha256":"{total.hexdigest()}"}}\n'
        require(line + file.read() == end.encode(), last, "the file is cut off or altered")
    require(header["namespace"] == log.namespace, 1, "the header names another namespace")
    require(contents <= log.digests, last, "content was altered or added")
    if header["with_content"]:
        gone = {task for kind, _, task, _ in log.digests - contents if kind != "examples"}
        require(gone <= log.erased, last, "content was left out")
    signer = "signer not checked"
    if checkpoint_path:
        checkpoint = json.loads(Path(checkpoint_path).read_bytes())
        valid = signs_head(checkpoint["public_key"], log.namespace, checkpoint)
        require(valid, checkpoint["position"], "the checkpoint is not this log's")
        log.compare(checkpoint)
        signer = f"matches the checkpoint at position {checkpoint['position']}"
    print(f"consistent, {signer}: {last} batches, signed up to position {log.signed_through}")
    print(f"ids: {len(log.used)}, open tasks: {len(log.open)}, messages checked: {len(contents)}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    try:
        verify(*sys.argv[1:])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        sys.exit(f"the file cannot be read: {error!r}")
