"""The tree, against RFC 9162's recursive definition."""

import random
from contextlib import closing
from hashlib import sha256

import msgspec
import pytest

from routebook.schemas import events
from routebook.store.batches import Chain, encode_batch
from routebook.store.merkle import (
    BatchLeaves,
    Frontier,
    peak_spans,
    proof_spans,
    subtree_hashes,
)
from routebook.store.task_index import TaskIndex


def tree_hash(hashes):
    if len(hashes) == 1:
        return hashes[0]
    split = 1
    while 2 * split < len(hashes):
        split *= 2
    return sha256(b"\1" + tree_hash(hashes[:split]) + tree_hash(hashes[split:])).digest()


def test_the_root_is_the_rfcs_however_the_leaves_arrive():
    chance, frontier, hashes = random.Random(0), Frontier(), []
    for _ in range(100):
        new = [chance.randbytes(32) for _ in range(chance.choice((1, 1, 2, 3, 8, 17)))]
        frontier.extend(list(new))
        hashes += new
        assert frontier.root == tree_hash(hashes)
        assert frontier.peaks == [tree_hash(hashes[a:b]) for a, b in peak_spans(len(hashes))]


def test_a_proof_gives_the_root_and_the_peaks_of_earlier_trees():
    chance = random.Random(1)
    for size in range(1, 70):
        hashes = [chance.randbytes(32) for _ in range(size)]
        leaves, cut = sorted(chance.sample(range(size), min(size, 3))), chance.randint(1, size)
        spans = [*proof_spans(size, leaves, [cut]), *((n, n + 1) for n in leaves)]
        given = {(a, b): tree_hash(hashes[a:b]) for a, b in spans}
        known = subtree_hashes(size, given)
        assert known[0, size] == tree_hash(hashes)
        assert all(known[a, b] == tree_hash(hashes[a:b]) for a, b in peak_spans(cut))
        with pytest.raises(ValueError, match="cover"):
            subtree_hashes(size, dict(list(given.items())[1:]))


def test_a_leaf_beside_a_hash_of_its_ancestor_is_refused():
    with pytest.raises(ValueError, match="cover"):
        subtree_hashes(4, {(0, 4): bytes(32), (1, 2): bytes(32)})


def test_a_salt_depends_on_the_whole_batch_and_on_the_first_event():
    def salt(neighbour, secret_check):
        pair = [msgspec.json.encode(events.Wiped(1, task)) for task in ("guessed", neighbour)]
        return BatchLeaves(encode_batch(2, "", "leader", pair), secret_check).leaf(0).salt

    assert len({salt("a", "1"), salt("b", "1"), salt("a", "2")}) == 3


def test_the_index_gives_any_subtree_and_survives_restarts(tmp_path):
    chance, chain, hashes, path = random.Random(2), Chain(), [], tmp_path / "index.sqlite"
    for sizes in ([1, 255], [3, 700, 0, 1], [64, 1100]):
        with closing(TaskIndex(path)) as index:
            assert index._resume()
            for size in sizes:
                batch = [events.Wiped(len(hashes), f"task-{n}") for n in range(size)]
                encoded = [msgspec.json.encode(event) for event in batch]
                chain.advance(encode_batch(chain.position + 1, chain.head, "leader", encoded))
                index.apply(batch, chain)
                hashes += BatchLeaves(chain.data, "").hashes()
            assert index.tree.frontier.root == tree_hash(hashes)
            for size in (len(hashes), *chance.sample(range(1, len(hashes)), 10)):
                for start, end in proof_spans(size, [chance.randrange(size)]):
                    assert index.tree.hash_of((start, end)) == tree_hash(hashes[start:end])
            for task_id in ("task-0", "task-254", "task-699"):
                for number, leaf in index.tree.kept_leaves(task_id, len(hashes)).items():
                    assert (leaf.hash(), index.tree.number_of(leaf)) == (hashes[number], number)
    with closing(TaskIndex(path)) as index:
        index._file.write([("UPDATE frontier SET size = size + ?", [(256,)])])
        assert not index._resume()
