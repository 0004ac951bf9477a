"""The agents of one trust domain, as a process. Each notes a run on disk before it acts.

python -m bench.faults.agents DOMAIN JOURNAL PORT...
"""

import asyncio
import os
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass

import uvloop

from tests.support.scripted_agent import ScriptedAgent

TOPICS = {
    "refunds": "Please refund my invoice",
    "network": "The router drops packets",
    "parcels": "Track that parcel delivery",
    "travel": "Book a flight to Lisbon",
}
DECLINE = "(not you)"


@dataclass(frozen=True)
class Role:
    domain: str
    topic: str
    manner: str  # answers at once, is polled, declines some, or is an a2a-sdk server that streams


ROLES = {
    "billing": Role("internal", "refunds", "picky"),
    "billing-spare": Role("internal", "refunds", "prompt"),
    "network": Role("internal", "network", "polled"),
    "parcels": Role("internal", "parcels", "prompt"),
    "partner-billing": Role("partner", "refunds", "prompt"),
    "partner-network": Role("partner", "network", "prompt"),
    "partner-travel": Role("partner", "travel", "sdk"),
}


def names_in(domain):
    return [name for name, role in ROLES.items() if role.domain == domain]


def scripted(name, port, note):
    role = ROLES[name]

    async def script(call):
        agent.requests.clear()
        agent.calls.clear()
        declines = role.manner == "picky" and DECLINE in call.text
        note(name, call.message["messageId"], call.text, "declined" if declines else "ran")
        if declines:
            return call.task("rejected")
        if role.manner == "polled":
            asyncio.get_running_loop().call_later(0.05, agent.finish, call.task_id, call.text)
            return call.task("working")
        return call.text

    skill = {"id": role.topic, "name": role.topic, "examples": [TOPICS[role.topic]]}
    agent = ScriptedAgent(name, script, skills=[skill])
    agent.port = port
    return agent


def from_sdk(name, port, note):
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

    async with AsyncExitStack() as stack:
        for name, port in zip(names_in(domain), map(int, ports), strict=True):
            make = from_sdk if ROLES[name].manner == "sdk" else scripted
            await stack.enter_async_context(make(name, port, note))
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
