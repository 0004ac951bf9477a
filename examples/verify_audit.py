"""Verifies a Routebook audit file or receipt from its documented format (docs/log-format.md).

    python verify_audit.py audit.jsonl [checkpoint.json]
    python verify_audit.py receipt.jsonl [checkpoint.json]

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
    """Whether the key signed the head and, if there is one, the root."""
    where = f"{namespace} {signed['position']} {signed['head']}"
    statements = [(signed["signature"], f"routebook head {where}")]
    if signed.get("root"):
        tree = f"{signed['leaves']} {signed['root']}"
        statements.append((signed["root_signature"], f"routebook root {where} {tree}"))
    return all(is_signed(public_key, *each) for each in statements)


def endorses(old_key, namespace, rotation):
    statement = f"routebook key {namespace} {rotation['public_key']}"
    return is_signed(old_key, rotation["endorsement"], statement)


def leaf_hash(position, log_format, salt, event):
    return sha256(f"\0{position} {log_format} ".encode() + salt + event.encode())


def node_hash(left, right):
    return sha256(bytes.fromhex(f"01{left}{right}"))


def root_of(peaks):
    return peaks[0] if len(peaks) == 1 else node_hash(peaks[0], root_of(peaks[1:]))


def events_as_stored(data):
    """The text of each event in a batch."""
    text, decoder = data.decode(), json.JSONDecoder()
    start = text.index('"events":[') + len('"events":[')
    while text[start] == "{":
        _, end = decoder.raw_decode(text, start)
        yield text[start:end]
        start = end + 1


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
        for note in filter(None, (answer.get("note"), answer.get("rewritten"))):
            yield "note", note["sequence"], event["task"], note["digest"]


class Log:
    def __init__(self):
        self.heads = [""]
        self.leaves, self.peaks, self.trees = 0, [], [None]
        self.namespace = self.key = self.secret_check = None
        self.signed_through = 0
        self.used, self.open, self.erased, self.digests = set(), set(), set(), {}
        self.segments, self.expired_until = [], -1

    def add(self, data):
        batch, position = json.loads(data), len(self.heads)
        require(batch["position"] == position, position, "a batch is out of place")
        require(batch["previous"] == self.heads[-1], position - 1, "the hash chain is broken")
        for event in batch["events"]:
            self.digests |= dict.fromkeys(digests_in(event), position)
            self.check(event, position)
        self.heads.append(sha256(data))
        self.add_leaves(data, position, batch.get("format", 1))

    def add_leaves(self, data, position, log_format):
        events = list(events_as_stored(data))
        seed = hashlib.sha256(self.secret_check.encode() + data).digest()
        salts = hashlib.shake_128(seed).digest(16 * len(events))
        for index, event in enumerate(events):
            salt = salts[16 * index : 16 * (index + 1)]
            self.peaks.append(leaf_hash(position, log_format, salt, event))
            self.leaves += 1
            while len(self.peaks) > self.leaves.bit_count():
                self.peaks[-2:] = [node_hash(*self.peaks[-2:])]
        self.trees.append((self.leaves, root_of(self.peaks)))

    def check(self, event, position):
        match event["type"]:
            case "LogOpened":
                require(self.key is None, position, "the log is opened twice")
                self.namespace, self.key = event["namespace"], event["public_key"]
                self.secret_check = event["secret_check"]
            case "KeyRotated":
                endorsed = endorses(self.key, self.namespace, event)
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
            case "DuplicatesErased":
                self.erased.update(("task", sequence) for sequence in event["sequences"])
            case "Archived":
                self.segments.append(event)
            case "ArchiveExpired":
                self.expired_until = max(self.expired_until, event["until"])

    def has_dropped(self, position):
        """Whether archiving accounts for the absence of content that was logged there."""
        return any(
            not each.get("with_content") or each["first_at"] <= self.expired_until
            for each in self.segments
            if each["first"] <= position <= each["last"]
        )

    def compare(self, signed):
        position = signed["position"]
        require(position < len(self.heads), len(self.heads), "the log was shortened")
        require(self.heads[position] == signed["head"], position, "the log was rewritten")
        if signed.get("root"):
            tree = signed["leaves"], signed["root"]
            require(self.trees[position] == tree, position, "a signed root is wrong")


def verify_log(path, checkpoint_path=None):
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
            elif len(log.heads) > 1 or not line.startswith(b'{"late_answer"'):
                log.add(line.removesuffix(b"\n"))
        last = len(log.heads) - 1
        end = f'{{"end":{last},"head":"{log.heads[-1]}","sha256":"{total.hexdigest()}"}}\n'
        require(line + file.read() == end.encode(), last, "the file is cut off or altered")
    require(header["namespace"] == log.namespace, 1, "the header names another namespace")
    require(contents <= log.digests.keys(), last, "content was altered or added")
    if header["with_content"]:
        for digest in log.digests.keys() - contents:
            kind, sequence, task, _ = digest
            accounted_for = kind == "examples" or {task, (kind, sequence)} & log.erased
            require(
                accounted_for or log.has_dropped(log.digests[digest]), last, "content was left out"
            )
    signer = "signer not checked"
    if checkpoint_path:
        checkpoint = json.loads(Path(checkpoint_path).read_bytes())
        valid = signs_head(checkpoint["public_key"], log.namespace, checkpoint)
        require(valid, checkpoint["position"], "the checkpoint is not this log's")
        log.compare(checkpoint)
        signer = f"matches the checkpoint at position {checkpoint['position']}"
    print(f"consistent, {signer}: {last} batches, signed up to position {log.signed_through}")
    print(f"ids: {len(log.used)}, open tasks: {len(log.open)}, messages checked: {len(contents)}")


def prove(receipt):
    """Check that the events lead to the signed root. Returns the subtrees on the way, by range."""
    head = receipt["checkpoint"]
    given = [((start, end), digest) for start, end, digest in receipt["proof"]]
    for entry in receipt["events"] + [each for each in receipt["configuration"] if each["salt"]]:
        salt = bytes.fromhex(entry["salt"])
        require(len(salt) == 16, entry["position"], "a salt has the wrong length")
        digest = leaf_hash(entry["position"], entry["format"], salt, entry["event"])
        given.append(((entry["number"], entry["number"] + 1), digest))
    unused, subtrees = dict(given), {}
    require(len(unused) == len(given), head["position"], "a place in the tree is given twice")

    def subtree(start, end):
        if (start, end) in unused:
            subtrees[start, end] = unused.pop((start, end))
        else:
            require(end - start > 1, head["position"], "the proof is incomplete")
            middle = start + 2 ** ((end - start - 1).bit_length() - 1)
            subtrees[start, end] = node_hash(subtree(start, middle), subtree(middle, end))
        return subtrees[start, end]

    is_proved = subtree(0, head["leaves"]) == head["root"] and not unused
    require(is_proved, head["position"], "an event is not in the signed log")
    return subtrees


def tie(receipt, subtrees, checkpoint):
    """Compare the checkpoint's peaks with the receipt's subtrees, and say what that proves."""
    position, peaks, leaves = (
        checkpoint["position"],
        checkpoint.get("peaks"),
        checkpoint.get("leaves"),
    )
    if not checkpoint.get("root"):
        return "the checkpoint has no root, so ask for a new one"
    is_whole = len(peaks) == leaves.bit_count() and root_of(peaks) == checkpoint["root"]
    require(is_whole, position, "the checkpoint's peaks were altered")
    start, shared = 0, []
    for peak in peaks:
        end = start + 2 ** ((leaves - start).bit_length() - 1)
        if (start, end) in subtrees:
            require(subtrees[start, end] == peak, position, "the log was rewritten")
            shared.append(range(start, end))
        start = end
    if all(any(entry["number"] in each for each in shared) for entry in receipt["events"]):
        return "every event is in the checkpoint's log"
    if len(shared) == len(peaks):
        return "its log goes on from the checkpoint"
    return "not tied to the checkpoint, so ask for a receipt made with --checkpoint"


def verify_receipt(path, checkpoint_path=None):
    first, seal_line, *content_lines, rest = Path(path).read_bytes().split(b"\n")
    receipt, seal = json.loads(first), bytes.fromhex(json.loads(seal_line)["seal"]).hex()
    head, keys = receipt["checkpoint"], [receipt["first_key"]]
    namespace, position = head["namespace"], head["position"]
    require(receipt["routebook_receipt"] == 1, 0, "an unknown format")
    for rotation in receipt["rotations"]:
        require(endorses(keys[-1], namespace, rotation), position, "a new key is not endorsed")
        keys.append(rotation["public_key"])
    require(signs_head(keys[-1], namespace, head), position, "a bad signature")
    is_sealed = is_signed(keys[-1], seal, f"routebook receipt {namespace} {sha256(first)}")
    is_exact = seal_line == f'{{"seal":"{seal}"}}'.encode() and not rest
    require(is_sealed and is_exact, position, "the receipt was altered")
    subtrees = prove(receipt)

    events = [json.loads(entry["event"]) for entry in receipt["events"]]
    kinds, numbers = [e["type"] for e in events], [e["number"] for e in receipt["events"]]
    tasks = {event["task"] for event in events if event["type"] != "DispatcherLeft"}
    is_one_task = tasks == {receipt["task"]} and kinds[0] in ("Received", "Adopted")
    require(is_one_task and numbers == sorted(numbers), position, "these are not one task's events")
    has_content = receipt["with_content"] and "Erased" not in kinds
    own = [event for event in events if event["type"] != "Duplicated"]
    due = {digest for event in own for digest in digests_in(event) if has_content}
    contents = [digest_of(json.loads(line), position) for line in content_lines]
    require(sorted(contents) == sorted(due), position, "content was altered, added or left out")

    signer = "signer not checked"
    if checkpoint_path:
        checkpoint = json.loads(Path(checkpoint_path).read_bytes())
        key = checkpoint["public_key"]
        valid = key in keys and signs_head(key, namespace, checkpoint)
        require(valid, checkpoint["position"], "the checkpoint's key did not sign this receipt")
        signer = f"signed by the checkpoint's key; {tie(receipt, subtrees, checkpoint)}"
    print(f"consistent, {signer}")
    print(f"task {receipt['task']!r}: {', '.join(kinds)}; messages checked: {len(contents)}")


def verify(path, checkpoint_path=None):
    with Path(path).open("rb") as file:
        is_receipt = file.readline().startswith(b'{"routebook_receipt"')
    (verify_receipt if is_receipt else verify_log)(path, checkpoint_path)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    try:
        verify(*sys.argv[1:])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        sys.exit(f"the file cannot be read: {error!r}")
