"""The desk's three A2A agents, with canned answers: python agents.py [FIRST_PORT]"""

import asyncio
import sys
from contextlib import AsyncExitStack, suppress

from a2a.types import AgentSkill

from routebook.services.demo.canned import CannedAgent, serve

# Agents that offer one skill id are equally relevant to a ticket about it.
ACCOUNT_ACCESS = AgentSkill(
    id="account-access",
    name="Account access",
    description="Unlocks accounts that are locked or suspended.",
    tags=["account", "login"],
    examples=["My account is locked", "Why has my account been suspended?"],
)

AGENTS = [
    CannedAgent(
        name="billing",
        description="Handles invoices, charges and refunds.",
        skills=[
            AgentSkill(
                id="refunds",
                name="Charges and refunds",
                description="Explains invoices and refunds wrong charges.",
                tags=["billing", "invoice"],
                examples=["I was charged twice", "Please refund last month's invoice"],
            ),
            ACCOUNT_ACCESS,
        ],
        answer="Billing has checked your invoices and set things right.",
    ),
    CannedAgent(
        name="technical",
        description="Troubleshoots the app and the API.",
        skills=[
            AgentSkill(
                id="troubleshooting",
                name="Troubleshooting",
                description="Diagnoses crashes, error messages and failed API calls.",
                tags=["bug", "api"],
                examples=["The app crashes on start", "The API returns error 500"],
            ),
            ACCOUNT_ACCESS,
        ],
        answer="An engineer has found the fault and fixed it.",
    ),
    CannedAgent(
        name="general",
        description="Answers general questions about the company.",
        skills=[
            AgentSkill(
                id="information",
                name="General information",
                description="Gives opening hours, office addresses and contact details.",
                tags=["hours", "contact"],
                examples=["When are you open?", "Where is your office?"],
            )
        ],
        answer="We are here from nine to five, and happy to help.",
    ),
]


async def main(first_port: int = 9011) -> None:
    async with AsyncExitStack() as stack:
        for offset, agent in enumerate(AGENTS):
            port = first_port and first_port + offset  # 0 takes free ports
            print(await stack.enter_async_context(serve(agent, port=port)), agent.name, flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*map(int, sys.argv[1:])))
