"""The one load generator, which Routebook and its peers both run under."""

import asyncio
import itertools
import json
import statistics
import sys
import time


async def measure(route, texts, seconds, in_flight, settle=None):
    """Keeps `in_flight` calls of `route` going for a time, and waits for the last of them.

    `settle` waits for work that the calls have left behind, which counts against the rate.
    """
    waits, began = [], time.perf_counter()

    async def keep_asking():
        while (asked := time.perf_counter()) < began + seconds:
            await route(next(texts))
            waits.append(time.perf_counter() - asked)

    await asyncio.gather(*(keep_asking() for _ in range(in_flight)))
    if settle:
        await settle()
    return {
        "tasks": len(waits),
        "per_s": len(waits) / (time.perf_counter() - began),
        "median_ms": 1000 * statistics.median(waits),
        "p99_ms": 1000 * sorted(waits)[len(waits) * 99 // 100],
    }


async def obey(route, texts, settle=None):
    """A driver's life: a `measure` for each line of input, and its figures as a line of output."""
    texts = itertools.cycle(texts)
    while line := await asyncio.to_thread(sys.stdin.readline):
        figures = await measure(route, texts, **json.loads(line), settle=settle)
        print(json.dumps(figures), flush=True)
