"""The benchmarks that need no peer or data set run to their end. No time is checked."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("command", "last_output"),
    [
        ("audit --decisions 500", "The receipt has"),
        ("console --decisions 500", "The report has"),
        ("faults.held --tasks 200 --seconds 0", "still held: 199"),
        ("faults.outage --tasks 200 --seconds 0", "broken: nothing"),
        ("memory backlog --tasks 200", "All have completed"),
    ],
)
def test_a_benchmark_runs_on_a_small_input(command, last_output):
    words = [sys.executable, "-m", *f"bench.{command}".split()]
    done = subprocess.run(words, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert last_output in done.stdout
