"""The desk's three agents, each a function with a canned answer: python agents.py [FIRST_PORT]"""

import sys
import threading
from contextlib import suppress

import routebook

REFUNDS = {
    "id": "refunds",
    "name": "Charges and refunds",
    "description": "Explains invoices and refunds wrong charges.",
    "tags": ["billing", "invoice"],
    "examples": ["I was charged twice", "Please refund last month's invoice"],
}
TROUBLESHOOTING = {
    "id": "troubleshooting",
    "name": "Troubleshooting",
    "description": "Diagnoses crashes, error messages and failed API calls.",
    "tags": ["bug", "api"],
    "examples": ["The app crashes on start", "The API returns error 500"],
}
INFORMATION = {
    "id": "information",
    "name": "General information",
    "description": "Gives opening hours, office addresses and contact details.",
    "tags": ["hours", "contact"],
    "examples": ["When are you open?", "Where is your office?"],
}
# Agents that offer one skill id are equally relevant to a ticket about it.
ACCOUNT_ACCESS = {
    "id": "account-access",
    "name": "Account access",
    "description": "Unlocks accounts that are locked or suspended.",
    "tags": ["account", "login"],
    "examples": ["My account is locked", "Why has my account been suspended?"],
}


def billing(text):
    """Handles invoices, charges and refunds."""
    return "Billing has checked your invoices and set things right."


def technical(text):
    """Troubleshoots the app and the API."""
    return "An engineer has found the fault and fixed it."


def general(text):
    """Answers general questions about the company."""
    return "We are here from nine to five, and happy to help."


SKILLS = {
    billing: [REFUNDS, ACCOUNT_ACCESS],
    technical: [TROUBLESHOOTING, ACCOUNT_ACCESS],
    general: [INFORMATION],
}


def main(first_port=9011):
    for offset, (function, skills) in enumerate(SKILLS.items()):
        port = first_port and first_port + offset  # 0 takes free ports
        agent = routebook.serve(function, skills=skills, port=port, background=True)
        print(agent.url, agent.name, flush=True)
    with suppress(KeyboardInterrupt):
        threading.Event().wait()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
