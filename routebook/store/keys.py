"""The coordinators' keys: files outside NATS, private to their owner, made once."""

import logging
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from routebook.schemas.errors import Refused
from routebook.store.signatures import content_digest, keyed_hash

_SECRET = "secret"
_NAMESPACES = "namespaces"  # a folder with an empty file for each namespace that has a log

logger = logging.getLogger("routebook")


class WrongKeys(Refused):
    """The key folder is not the one that this log was written with."""


def has_secret(folder: Path) -> bool:
    return (folder / _SECRET).exists()


def has_led(folder: Path, namespace: str) -> bool:
    """Whether a coordinator with this key folder has seen a log in the namespace."""
    return (folder / _NAMESPACES / namespace).exists()


def has_led_as_0_1_0(folder: Path) -> bool:
    """Whether Routebook 0.1.0, which did not record the namespace, has led with this folder."""
    return not (folder / _NAMESPACES).exists() and any(folder.glob(_signing_file("*")))


def missing_keys(folder: Path) -> WrongKeys:
    return WrongKeys(
        f"the keys in {folder} are missing, or are not those of this log, so this coordinator "
        "refuses to lead; restore them, and give every coordinator of a namespace the same "
        "--keys folder"
    )


class Keys:
    """The keys of one namespace. The folder and its secret are made if they do not exist."""

    def __init__(self, folder: Path, namespace: str) -> None:
        self.folder, self._namespace = folder, namespace
        try:
            if not has_secret(folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                (folder / _NAMESPACES).mkdir(mode=0o700, exist_ok=True)
                self._create(_SECRET, secrets.token_bytes(32))
        except OSError as error:
            raise Refused(f"cannot make keys in {folder}: {error.strerror}") from error
        self._secret = keyed_hash(self._read(_SECRET), f"namespace {namespace}".encode())
        self.secret_check = keyed_hash(self._secret, b"check").hex()

    def record_log(self) -> None:
        """Note that the namespace has a log, so that an empty store is later noticed."""
        try:
            (self.folder / _NAMESPACES).mkdir(mode=0o700, exist_ok=True)
            if not has_led(self.folder, self._namespace):
                (self.folder / _NAMESPACES / self._namespace).touch(mode=0o600)
        except OSError as error:
            logger.warning(
                "cannot write to %s (%s), so an emptied NATS store would not be noticed",
                self.folder,
                error.strerror,
            )

    def task_key(self, task_id: str) -> bytes:
        return keyed_hash(self._secret, b"task " + task_id.encode())

    def digest(self, task_id: str, content: bytes) -> str:
        return content_digest(self.task_key(task_id), content)

    def conversation(self, name: str) -> str:
        return keyed_hash(self._secret, b"conversation " + name.encode())[:16].hex()

    def user(self, user_id: str) -> str:
        return keyed_hash(self._secret, b"user " + user_id.encode())[:16].hex()

    def authenticate(self, purpose: str, data: bytes) -> str:
        """Return a code that only a coordinator can compute, unlike a digest with a task's key."""
        return keyed_hash(self._secret, f"{purpose}:".encode() + data).hex()

    def new_signing_key(self) -> str:
        """Make and keep a key, and return its public half."""
        key = Ed25519PrivateKey.generate()
        public_key = key.public_key().public_bytes_raw().hex()
        self._create(_signing_file(public_key), key.private_bytes_raw())
        return public_key

    def signing_key(self, public_key: str) -> Ed25519PrivateKey:
        key = Ed25519PrivateKey.from_private_bytes(self._read(_signing_file(public_key)))
        if key.public_key().public_bytes_raw().hex() != public_key:
            raise self.mismatch()
        return key

    def mismatch(self) -> WrongKeys:
        return missing_keys(self.folder)

    def _read(self, name: str) -> bytes:
        try:
            key = bytes.fromhex((self.folder / name).read_text("utf-8-sig"))
        except FileNotFoundError:
            raise self.mismatch() from None
        except OSError as error:
            raise WrongKeys(f"cannot read the key {self.folder / name}: {error.strerror}") from None
        except ValueError:
            key = b""
        if len(key) != 32:
            raise WrongKeys(
                f"the key {self.folder / name} is damaged: it must be 64 hex digits, in UTF-8; "
                "restore it from a backup"
            )
        return key

    def _create(self, name: str, key: bytes) -> None:
        """Write a key unless it exists, atomically, so that coordinators starting at once agree."""
        with tempfile.NamedTemporaryFile("w", dir=self.folder) as draft:
            print(key.hex(), file=draft, flush=True)
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, self.folder / name)
        directory = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _signing_file(public_key: str) -> str:
    return f"signing-{public_key[:16]}"
