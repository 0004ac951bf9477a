"""The console's pages and `routebook report` on a long log.

    uv run python -m bench.console [--decisions 100000] [--keep DIR]

The log is that of `bench.audit`, and the two can share a kept folder. The console runs in one
process with a coordinator and a dispatcher, as `routebook up --http` runs it.
"""

import re
import signal
import statistics
import subprocess
import time
from pathlib import Path

import httpx

from bench.audit import ROUTEBOOK, main, measure, task_id, write_log_once
from routebook.services.local_server import local_server

REPEATS = 7


def timed(client, path, **options):
    began = time.perf_counter()
    text = client.request("POST" if options else "GET", path, **options).text
    return (time.perf_counter() - began) * 1000, text


def usage(process):
    """Resident megabytes and CPU seconds."""
    words = ["ps", "-o", "rss=,time=", "-p", str(process.pid)]
    size_kb, clock = subprocess.check_output(words, text=True).split()
    return int(size_kb) / 1e3, sum(float(n) * 60**i for i, n in enumerate(clock.split(":")[::-1]))


def cpu_seconds(process):
    """Of the process's main thread, which serves the pages. Linux only; elsewhere it is 0."""
    stats = Path(f"/proc/{process.pid}/schedstat")
    return int(stats.read_text().split()[0]) / 1e9 if stats.exists() else 0


def spread(times_ms):
    ordered = sorted(times_ms)
    median, p99 = statistics.median(ordered), ordered[len(ordered) * 99 // 100]
    return f"median {median:.0f} ms, p99 {p99:.0f} ms, worst {ordered[-1]:.0f} ms"


def while_loading(client, process):
    began, (size_mb, cpu_s) = time.perf_counter(), usage(process)
    pages_ms, waits_ms, text = [], [], "Still loading"
    while any(notice in text for notice in ("Still loading", "behind the log", "Only the oldest")):
        took_ms, text = timed(client, "/")
        text += client.get("/?q=nothing").text
        pages_ms.append(took_ms)
        for _ in range(20):
            waits_ms.append(timed(client, "/static/icon.svg")[0])
            time.sleep(0.05)
    loaded_mb, loaded_s = usage(process)
    print(f"History loaded in {time.perf_counter() - began:.0f} s ({loaded_s - cpu_s:.0f} CPU s).")
    print(f"Memory went from {size_mb:.0f} to {loaded_mb:.0f} MB.")
    print(f"Meanwhile the task list took: {spread(pages_ms)}")
    print(f"and a wait for the event loop took: {spread(waits_ms)}\n")


def pages(client, process, decisions):
    # The last task before a snapshot is the furthest from the one before it.
    worst = task_id(decisions // 2 - 1)
    print("| Page | Median ms | CPU ms |\n|---|---|---|")
    for label, path, options in (
        ("The task list", "/", {}),
        ("Search by agent and status", "/?agent=visas-basic&status=failed", {}),
        ("Search by part of an id", f"/?id={worst[8:20]}", {}),
        ("Search by words", "/?q=renew+visa", {}),
        ("Search for a word that every task has", "/?q=please", {}),
        ("Quality, over all time", "/quality", {}),
        ("The review queue", "/review", {}),
        ("One agent", "/agent?name=visas-basic", {}),
        ("Traffic, over all time", "/traffic", {}),
        ("One task", f"/task?id={worst}", {}),
        ("One task, replayed", f"/task?id={worst}&replay=1", {}),
        ("An unknown id", "/task?id=nobody", {}),
        ("Agents", "/agents", {}),
        ("Revisions", "/revisions", {}),
        ("Try", "/try", {"data": {"text": "Please renew my visa"}}),
    ):
        began_s = cpu_seconds(process)
        times_ms = [timed(client, path, **options)[0] for _ in range(REPEATS)]
        cpu_ms = 1000 * (cpu_seconds(process) - began_s) / REPEATS
        print(f"| {label} | {statistics.median(times_ms):.0f} | {cpu_ms:.0f} |", flush=True)


def run(folder, decisions):
    keys = folder / "keys"
    with local_server(folder, sync=False) as server:
        write_log_once(server.url, keys, decisions)
        live = ["--nats", server.url]
        words = [*ROUTEBOOK, "up", *live, "--keys", keys, "--http", "127.0.0.1:0"]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, cwd=folder) as up:
            try:
                ready = next(line for line in up.stdout if line.startswith("ready"))
                url = re.search(r"http://[0-9.:]+", ready)[0]
                with httpx.Client(base_url=url, timeout=60) as web:
                    while_loading(web, up)
                    pages(web, up, decisions)
                print("\n| Command | CPU s | Wall s | Decisions a CPU second | Peak MB |")
                print("|---|---|---|---|---|")
                file, page = folder / "audit.jsonl", folder / "audit.html"
                measure("`export`", [*ROUTEBOOK, "export", file, *live], decisions)
            finally:
                up.send_signal(signal.SIGTERM)
    measure("`report --from`", [*ROUTEBOOK, "report", page, "--from", file], decisions)
    print(f"\nThe report has {page.stat().st_size:,} bytes.")


if __name__ == "__main__":
    main(run, __doc__)
