"""The statements that are signed, the digests of content, and their checks. Keys are hex."""

import hashlib

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from routebook.schemas.control import Checkpoint
from routebook.schemas.events import Signed
from routebook.store.batches import Chain
from routebook.store.merkle import Frontier, root_of


def head_statement(namespace: str, position: int, head: str) -> bytes:
    return f"routebook head {namespace} {position} {head}".encode()


def root_statement(namespace: str, position: int, head: str, leaves: int, root: str) -> bytes:
    return f"routebook root {namespace} {position} {head} {leaves} {root}".encode()


def receipt_statement(namespace: str, receipt: bytes) -> bytes:
    return f"routebook receipt {namespace} {hashlib.sha256(receipt).hexdigest()}".encode()


def key_statement(namespace: str, public_key: str) -> bytes:
    return f"routebook key {namespace} {public_key}".encode()


def is_signed(public_key: str, signature: str, statement: bytes) -> bool:
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
        key.verify(bytes.fromhex(signature), statement)
    except (InvalidSignature, ValueError):
        return False
    return True


def sign_log(key: Ed25519PrivateKey, namespace: str, chain: Chain, tree: Frontier) -> Checkpoint:
    """Sign the head and the root. The head has its own signature, which older verifiers check."""
    where, root = (namespace, chain.position, chain.head), tree.root.hex()
    return Checkpoint(
        *where,
        signature=key.sign(head_statement(*where)).hex(),
        public_key=key.public_key().public_bytes_raw().hex(),
        leaves=tree.size,
        root=root,
        root_signature=key.sign(root_statement(*where, tree.size, root)).hex(),
        peaks=tuple(peak.hex() for peak in tree.peaks),
    )


def signed_event(at: int, of: Checkpoint) -> Signed:
    return Signed(at, of.position, of.head, of.signature, of.leaves, of.root, of.root_signature)


def has_valid_signatures(signed: Signed | Checkpoint, namespace: str, public_key: str) -> bool:
    where = namespace, signed.position, signed.head
    if not is_signed(public_key, signed.signature, head_statement(*where)):
        return False
    if not (signed.leaves or signed.root or signed.root_signature):
        return True
    statement = root_statement(*where, signed.leaves, signed.root)
    return is_signed(public_key, signed.root_signature, statement)


def is_valid_checkpoint(checkpoint: Checkpoint) -> bool:
    """Whether its own key signed it, and its peaks give its root."""
    try:
        peaks = [bytes.fromhex(peak) for peak in checkpoint.peaks]
    except ValueError:
        return False
    return (
        checkpoint.leaves >= 0
        and [len(peak) for peak in peaks] == [32] * checkpoint.leaves.bit_count()
        and (root_of(peaks).hex() if peaks else "") == checkpoint.root
        and has_valid_signatures(checkpoint, checkpoint.namespace, checkpoint.public_key)
    )


def keyed_hash(key: bytes, data: bytes) -> bytes:
    return hashlib.blake2b(data, key=key, digest_size=32).digest()


def content_digest(task_key: bytes, content: bytes) -> str:
    """Return a keyed digest, with which only the key's holder can test a guess at the content."""
    return keyed_hash(task_key, content).hex()
