"""The index of tasks' words, on a real task stream."""

import asyncio
import json
import os
import random
from contextlib import closing

import numpy as np
import pytest

from routebook.broker.streams import declare
from routebook.replay import text_index
from routebook.replay.text_index import TextIndex
from routebook.schemas.errors import InvalidInput
from routebook.store.task_search import Query


@pytest.fixture
async def index(bus, tmp_path, monkeypatch):
    monkeypatch.setattr(text_index, "_SEGMENT_ENTRIES", 40)
    await declare(bus, 1)
    with closing(TextIndex(bus, tmp_path)) as index:
        yield index


async def send(bus, index, *tasks):
    for task in tasks:
        await bus.publish(bus.names.tasks(), json.dumps(task).encode())
    await index.catch_up(lambda: asyncio.sleep(0))


def found(index, **given):
    return index.resolve(Query.parse(given)).among.tolist()


async def test_words_are_found_as_people_type_them(bus, index):
    texts = ("Refunded the Café's invoices!", "DNS fails", "환불을 해주세요", "我的订单在哪里")
    turn = {"parts": [{"text": "internal DNS"}], "conversation": "Chat 1"}
    await send(bus, index, *({"text": text} for text in texts), turn, ["not a task"])
    for words, sequences in {
        "refund INVOICE cafe": [1],
        "dns": [2, 5],
        "dns failing": [2],
        "dns refund": [],
        "internet": [],
        "환불": [3],
        "订单": [4],
        '"dns" OR *': [],
    }.items():
        assert found(index, q=words) == sequences, words
    assert (found(index, conversation="Chat 1"), found(index, conversation="chat 1")) == ([5], [])
    with pytest.raises(InvalidInput, match="words of letters or digits"):
        found(index, q="?!")


async def test_each_form_of_a_word_finds_the_others(bus, index):
    families = [
        "delay delays delayed delaying",
        "ship ships shipped shipping",
        "query queries queried",
        "address addresses addressed",
        "agree agreed agrees",
        "bill bills billed billing",
        "1100",
        "110",
    ]
    await send(bus, index, *({"text": family.split()[0]} for family in families))
    for sequence, family in enumerate(families, 1):
        for word in family.split():
            assert found(index, q=word) == [sequence], word


async def test_a_producers_conversation_is_found_by_its_full_name_too(bus, index):
    for producer in ("shop", "bank"):
        turn = json.dumps({"text": "Hello", "conversation": "chat"}).encode()
        await bus.publish(f"{bus.names.tasks()}.default.from.{producer}", turn)
    await send(bus, index)
    assert found(index, conversation="chat") == [1, 2]
    assert found(index, conversation="@bank::chat") == [2]


async def test_erasure_leaves_no_entry_in_memory_or_on_disk(bus, index, tmp_path):
    chance, words = random.Random(0), ["red", "green", "blue", "black", "white"]
    texts = {sequence: chance.sample(words, 3) for sequence in range(1, 91)}
    erased = set(chance.sample(sorted(texts), 30))
    index.erase(early := sorted(erased)[::2])  # before their messages are read
    await send(bus, index, *({"text": " ".join(text)} for text in texts.values()))
    index.erase(erased.difference(early))
    for word in words:
        kept = [at for at, text in texts.items() if word in text and at not in erased]
        assert found(index, q=word) == kept
    on_disk = np.frombuffer(os.pread(index._file.fileno(), 1 << 20, 0), np.uint64)
    assert 0 < len(index._recent) == 3 * 60 - np.count_nonzero(on_disk) < 3 * 60
    assert list(tmp_path.iterdir()) == []  # nothing outlives the process
    index.clear()
    assert not any(os.pread(index._file.fileno(), 1 << 20, 0))
    assert found(index, q="red") == []
