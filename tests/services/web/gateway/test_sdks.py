"""The A2A gateway, as the official SDKs' clients see it."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.services.dispatcher.test_sdks import JS, TOOLS

CLIENTS = {
    "python-1": (sys.executable, "python_current.py"),
    "python-0.3": (TOOLS / "a2a-sdk-0.3.26/bin/python", "python_older.py"),
    "js-1": ("node", "javascript.cjs"),
}


async def by_last_word(call):
    if call.text.endswith("ask"):
        return call.task("input_required", said="Which invoice?")
    return call.task("working") if call.text.endswith("slowly") else f"Refunded {call.text}"


@pytest.mark.parametrize("sdk", CLIENTS)
async def test_ask_answer_stream_get_and_cancel(web, agent, sdk):
    program, script = CLIENTS[sdk]
    if not shutil.which(program) or (sdk == "js-1" and not JS.exists()):
        pytest.skip(f"{sdk} is not installed; run scripts/install-a2a-servers")
    agent.script = by_last_word
    output = await asyncio.to_thread(
        subprocess.check_output,
        [program, Path(__file__).parent / "sdk_clients" / script, web.url],
        env=os.environ | {"NODE_PATH": str(JS / "node_modules")},
        timeout=100,
    )
    assert json.loads(output) == {
        "states": ["TASK_STATE_INPUT_REQUIRED", "TASK_STATE_COMPLETED", "TASK_STATE_CANCELED"],
        "first": "task",
        "answer": "Refunded number 12",
    }
