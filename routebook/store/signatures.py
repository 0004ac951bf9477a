"""The statements that are signed, the digests of content, and their checks. Keys are hex."""

import hashlib

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey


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


def keyed_hash(key: bytes, data: bytes) -> bytes:
    return hashlib.blake2b(data, key=key, digest_size=32).digest()


def content_digest(task_key: bytes, content: bytes) -> str:
    """Return a keyed digest, with which only the key's holder can test a guess at the content."""
    return keyed_hash(task_key, content).hex()
