"""How cost grows with the number of agents, the size of a task and the shape of the traffic."""

import asyncio
import itertools
import json
import random
import secrets
import string
import time
from statistics import median
from urllib.parse import urljoin

import aiohttp

import routebook
from bench import volumes
from bench.commands import seconds
from bench.load import measure
from bench.system import ROUTEBOOK, busy_s, instant_agent, routebook_up
from bench.tables import table
from bench.workload import card, help_desk

AGENTS = (1, 100, 1000, 5000)
TASK_BYTES = (100, 10_000, 100_000, 900_000)
HTTP = ("--http", "127.0.0.1:0")
IDLE_S = 4


def made_up_agents(count):
    """Cards and texts in made-up words. Each agent has eight of its own, and shares the rest."""
    chance = random.Random(count)

    def words(number):
        return ["".join(chance.choices(string.ascii_lowercase, k=7)) for _ in range(number)]

    def sentence(own):
        return " ".join([*chance.sample(own, 4), *chance.sample(shared, 3)])

    shared, topics = words(300), [words(8) for _ in range(count)]
    cards = [
        card(f"agent-{number}", sentence(own), [sentence(own) for _ in range(3)])
        for number, own in enumerate(topics)
    ]
    return cards, [sentence(chance.choice(topics)) for _ in range(5000)]


async def ask(book, text, **fields):
    result = await book.ask(text, **fields)
    assert result.status == "completed", result
    return result


async def ask_gateway(session, up, text):
    message = {"messageId": secrets.token_hex(8), "role": "ROLE_USER", "parts": [{"text": text}]}
    call = {"jsonrpc": "2.0", "id": 0, "method": "SendMessage", "params": {"message": message}}
    async with session.post(up.http_url, json=call, headers={"A2A-Version": "1.0"}) as reply:
        assert b"TASK_STATE_COMPLETED" in await reply.read(), await reply.text()


async def ask_api(session, up, text):
    async with session.post(urljoin(up.http_url, "/api/tasks"), json={"text": text}) as reply:
        assert (await reply.json())["status"] == "completed", await reply.text()


async def lone_ms(route, texts):
    waits = []
    for text in texts:
        began = time.perf_counter()
        await route(text)
        waits.append(1000 * (time.perf_counter() - began))
    return median(waits)


async def lone_tasks(up, book, texts):
    async with aiohttp.ClientSession() as session:
        return {
            "`ask`, ms": await lone_ms(lambda text: ask(book, text), texts),
            "The HTTP API, ms": await lone_ms(lambda t: ask_api(session, up, t), texts),
            "The A2A gateway, ms": await lone_ms(lambda t: ask_gateway(session, up, t), texts),
        }


def time_commands(up, texts, task_id):
    folder, nats = up.config.parent, ["--nats", up.url]
    tasks, cases = folder / "tasks.jsonl", folder / "cases.jsonl"
    for file, more in ((tasks, {}), (cases, {"agent": "agent-0"})):
        file.write_text("".join(json.dumps({"text": text} | more) + "\n" for text in texts))
    lines = {
        "`send`": ["send", texts[0]],
        f"`send --file`, {len(texts):,} tasks": ["send", "--file", tasks],
        f"`watch`, {len(texts):,} Decisions": ["watch", "decisions", "--count", str(len(texts))],
        "`result`": ["result", task_id],
        "`retry`": ["retry", task_id],
        "`route`": ["route", texts[0]],
        "`tasks`": ["tasks"],
        "`status`": ["status"],
        "`agents`": ["agents"],
        "`config`": ["config"],
        "`apply`, unchanged": ["apply", up.config],
        "`history`": ["history"],
        "`pause`": ["pause", "agent-0"],
        "`resume`": ["resume", "agent-0"],
        "`explain`": ["explain", task_id],
        "`receipt`": ["receipt", task_id, folder / "receipt.jsonl"],
        "`replay`": ["replay"],
        "`replay --what-if`": ["replay", "--what-if", up.config],
        "`checkpoint`": ["checkpoint"],
        "`verify`": ["verify"],
        "`export`": ["export", folder / "audit.jsonl"],
        "`report`": ["report", folder / "report.html"],
        "`feedback --teach`": ["feedback", task_id, "--agent", "agent-0", "--teach"],
        "`erase`": ["erase", task_id],
    }
    times = {name: seconds(*ROUTEBOOK, *line, *nats) for name, line in lines.items()}
    times[f"`eval`, {len(texts):,} rows"] = seconds(*ROUTEBOOK, "eval", cases, "-c", up.config)
    return {f"{name}, s": taken for name, taken in times.items()}


async def among_agents(count, agent_url):
    cards, texts = made_up_agents(count)
    began = time.perf_counter()
    with routebook_up(cards, agent_url, "none", *HTTP) as up:
        figures = {"`up` until ready, s": time.perf_counter() - began}
        async with routebook.connect(up.url) as book:
            figures |= await lone_tasks(up, book, texts[-21:])
            before_s = busy_s(up)
            run = await measure(lambda text: ask(book, text), itertools.cycle(texts), 2, 256)
            figures["Tasks a second"] = run["per_s"]
            figures["CPU µs a task"] = 1e6 * (busy_s(up) - before_s) / run["tasks"]
            last = (await ask(book, texts[0])).task_id
        await asyncio.sleep(2)
        before_s = busy_s(up)
        await asyncio.sleep(IDLE_S)
        figures["Idle, % of a core"] = 100 * (busy_s(up) - before_s) / IDLE_S
        figures["Memory of `up`, MB"] = up.services.memory_info().rss / 1e6
        return figures | time_commands(up, texts[:1000], last)


async def of_size(size, up, book, texts):
    long = [(f"{text}. " + ". ".join(texts) * (size // 5000 + 1))[:size] for text in texts[:11]]
    figures = await lone_tasks(up, book, long)
    before_s = busy_s(up)
    run = await measure(lambda text: ask(book, text), itertools.cycle(long), 1, 32)
    figures["Tasks a second"] = run["per_s"]
    figures["CPU µs a task"] = 1e6 * (busy_s(up) - before_s) / run["tasks"]
    return figures


async def all_at_once(up, book, texts, count, conversations=0):
    name, before_s, began = secrets.token_hex(4), busy_s(up), time.perf_counter()
    await asyncio.gather(
        *(
            ask(book, text, conversation=f"{name}-{n % conversations}" if conversations else None)
            for n, text in zip(range(count), itertools.cycle(texts))
        )
    )
    return [time.perf_counter() - began, 1e6 * (busy_s(up) - before_s) / count]


def by_column(heading, columns):
    names = next(iter(columns.values()))
    rows = ([name, *(figures[name] for figures in columns.values())] for name in names)
    return table([heading, *(f"{size:,}" for size in columns)], rows)


async def tables():
    cards, texts = help_desk()
    with instant_agent() as (agent_url, _):
        agents = {count: await among_agents(count, agent_url) for count in AGENTS}
        by_volume = await asyncio.to_thread(volumes.details, cards, texts, agent_url)
        shapes = []
        with routebook_up(cards, agent_url, "none", *HTTP) as up:
            async with routebook.connect(up.url) as book:
                sizes = {size: await of_size(size, up, book, texts) for size in TASK_BYTES}
                for count, talks in ((1000, 1), (1000, 1000), (10_000, 100), (10_000, 10_000)):
                    figures = await all_at_once(up, book, texts, count, talks)
                    shapes.append([f"{count:,} turns, conversations: {talks:,}", *figures])
        with routebook_up(cards, f"{agent_url}/after/10", "none", concurrency=10_000) as up:
            async with routebook.connect(up.url) as book:
                for count in (1000, 10_000):
                    figures = await all_at_once(up, book, texts, count)
                    shapes.append([f"{count:,} calls that each take 10 s", *figures])
    return {
        "agents": by_column("Agents", agents),
        "volumes": by_volume,
        "sizes": by_column("Bytes in a task", sizes),
        "shapes": table(["Published at once", "All answered, s", "CPU µs a task"], shapes),
    }
