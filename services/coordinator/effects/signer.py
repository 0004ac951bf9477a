"""Signs the head of the log, and the root of its Merkle tree."""

import asyncio

from routebook.schemas.clock import now_ms
from routebook.schemas.control import Checkpoint
from routebook.schemas.events import KeyRotated
from routebook.services.coordinator.leader import Leader
from routebook.store.keys import Keys
from routebook.store.signatures import key_statement, sign_log, signed_event

_INTERVAL_S = 1.0


class Signer:
    def __init__(self, leader: Leader, keys: Keys) -> None:
        self._leader, self._keys, self._state = leader, keys, leader.state
        self._key = keys.signing_key(self._state.public_key)
        self._signed = 0

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            if self._leader.log.last_to_sign > self._signed:
                self._sign()

    async def checkpoint(self) -> Checkpoint:
        """Sign the log after every event that has been emitted so far, and return the signature."""
        await self._leader.committed()
        checkpoint = self._sign()
        await self._leader.committed()
        return checkpoint

    def rotate_key(self, request_id: str) -> None:
        """Rotate the signing key, unless this request has already done so under any leader."""
        if request_id in self._state.rotation_requests:
            return
        public_key = self._keys.new_signing_key()
        endorsement = self._key.sign(key_statement(self._state.namespace, public_key))
        self._key = self._keys.signing_key(public_key)
        self._leader.submit(KeyRotated(now_ms(), public_key, endorsement.hex(), request_id))

    def _sign(self) -> Checkpoint:
        chain, tree = self._leader.log.chain, self._leader.index.tree.frontier
        checkpoint = sign_log(self._key, self._state.namespace, chain, tree)
        self._leader.submit(signed_event(now_ms(), checkpoint))
        self._signed = chain.position
        return checkpoint
