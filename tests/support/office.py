"""A whole system with two agents, which the commands and the examples reach by the environment."""

from dataclasses import dataclass

import pytest

from routebook.client.asynchronous import Client
from tests.support.scripted_agent import ScriptedAgent
from tests.support.system import agents_toml

REFUND = "Please refund my invoice"
DNS = "DNS resolution fails"


@dataclass
class Office:
    book: Client
    billing: ScriptedAgent
    network: ScriptedAgent


@pytest.fixture
async def office(start_system, nats_url, namespace, monkeypatch):
    monkeypatch.setenv("NATS_URL", nats_url)
    monkeypatch.setenv("ROUTEBOOK_NAMESPACE", namespace)
    refunds = {"id": "refunds", "examples": [REFUND, "I was charged twice"]}
    faults = {
        "id": "faults",
        "examples": [DNS, "Packet loss is high", "Fix retransmission issues for a customer"],
    }
    async with (
        ScriptedAgent("billing", skills=[refunds], streaming=True) as billing,
        ScriptedAgent("network", skills=[faults]) as network,
    ):
        book = await start_system(agents_toml({"billing": billing.url, "network": network.url}))
        yield Office(book, billing, network)
