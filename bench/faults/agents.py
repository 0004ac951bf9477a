"""The agents of one trust domain, as a process. Each notes a run on disk before it acts.

python -m bench.faults.agents DOMAIN JOURNAL PORT...

While the file `AGENT.illness` beside the journal names one of `ILLNESSES`, that agent has it.
"""

import asyncio
import os
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import uvloop
from aiohttp import web

from tests.support.scripted_agent import ScriptedAgent

TOPICS = {
    "refunds": "Please refund my invoice",
    "network": "The router drops packets",
    "parcels": "Track that parcel delivery",
    "travel": "Book a flight to Lisbon",
    "payouts": "Wire the quarterly bonus",
}
DECLINE = "(not you)"
ERRORS = {
    "401": {"status": 401},
    "500": {"status": 500},
    "502": {"status": 502},
    "503": {"status": 503, "headers": {"Retry-After": "2"}},
}
ILLNESSES = (*ERRORS, "hangs", "acts, then 500")


@dataclass(frozen=True)
class Role:
    domain: str
    topic: str
    manner: str  # answers at once, is polled, declines some, or is an a2a-sdk server that streams
    approval: bool = False


ROLES = {
    "billing": Role("internal", "refunds", "picky"),
    "billing-spare": Role("internal", "refunds", "prompt"),
    "network": Role("internal", "network", "polled"),
    "parcels": Role("internal", "parcels", "prompt"),
    "payouts": Role("internal", "payouts", "prompt", approval=True),
    "partner-billing": Role("partner", "refunds", "prompt"),
    "partner-network": Role("partner", "network", "prompt"),
    "partner-travel": Role("partner", "travel", "sdk"),
}


def names_in(domain):
    return [name for name, role in ROLES.items() if role.domain == domain]


def scripted(name, port, note, illnesses):
    role = ROLES[name]

    def guard(request):
        error = ERRORS.get(illnesses.get(name)) if request.method == "POST" else None
        return web.Response(**error) if error else None

    async def script(call):
        agent.requests.clear()
        agent.calls.clear()
        declines = role.manner == "picky" and DECLINE in call.text
        note(name, call.message["messageId"], call.text, "declined" if declines else "ran")
        while illnesses.get(name) == "hangs":
            await asyncio.sleep(0.1)
        if illnesses.get(name) == "acts, then 500":
            return web.Response(status=500)
        if declines:
            return call.task("rejected")
        if role.manner == "polled":
            asyncio.get_running_loop().call_later(0.05, agent.finish, call.task_id, call.text)
            return call.task("working")
        return call.text

    skill = {"id": role.topic, "name": role.topic, "examples": [TOPICS[role.topic]]}
    agent = ScriptedAgent(name, script, skills=[skill])
    agent.port, agent.guard = port, guard
    return agent


def from_sdk(name, port, note, _):
    from routebook import AgentServer

    async def echo(text, message_id):
        note(name, message_id, text, "ran")
        return text

    topic = ROLES[name].topic
    skill = {"id": topic, "name": topic, "examples": [TOPICS[topic]]}
    return AgentServer(echo, name=name, skills=[skill], port=port)


async def main(domain, journal, *ports):
    file = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(agent, message_id, text, deed):
        os.write(file, f"{agent} {message_id} {text.rpartition('#')[2]} {deed}\n".encode())

    illnesses = {}
    files = {name: Path(journal).with_name(f"{name}.illness") for name in names_in(domain)}
    async with AsyncExitStack() as stack:
        for name, port in zip(names_in(domain), map(int, ports), strict=True):
            make = from_sdk if ROLES[name].manner == "sdk" else scripted
            await stack.enter_async_context(make(name, port, note, illnesses))
        print("ready", flush=True)
        while True:
            illnesses |= {name: file.read_text() for name, file in files.items() if file.exists()}
            await asyncio.sleep(0.2)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
