"""A company's help desk: ten agents, and requests as people word them. No request is on a card."""

import itertools
import json
import random

# For each agent: its description, the examples on its card, and the requests that it is sent.
DESKS = {
    "invoices": (
        "Finds, corrects and explains invoices, and refunds wrong charges",
        "Send me last month's invoice|Refund a double charge|Correct the VAT number on an invoice",
        "I need a copy of the March invoice|We were billed twice for the same order|"
        "The tax amount looks wrong on our latest bill|Can I get my money back for this charge?",
    ),
    "parcels": (
        "Tracks parcels and changes their delivery address or date",
        "Where is my parcel?|Change the delivery address|The courier missed the delivery",
        "Track the parcel that I ordered on Monday|My package still has not turned up|"
        "Deliver it to the office instead of my home|The box arrived crushed and half open",
    ),
    "accounts": (
        "Resets passwords, unlocks accounts and sets up two-factor sign-in",
        "Reset my password|My account is locked|Set up two-factor on a new phone",
        "I forgot my password again|It will not let me log in since this morning|"
        "Unlock the account of our new colleague|The authenticator codes are always rejected",
    ),
    "network": (
        "Diagnoses Wi-Fi, VPN and DNS faults",
        "The VPN keeps dropping|Wi-Fi is slow on the third floor|An internal site does not resolve",
        "I cannot connect to the VPN from the hotel|The internet is crawling in the east wing|"
        "DNS lookups time out for the wiki|Video calls freeze whenever I am on wireless",
    ),
    "printers": (
        "Fixes printers and scanners, and orders toner",
        "The printer has a paper jam|Order black toner|Scan to email does not work",
        "The printer by the kitchen is out of toner|Every page comes out with grey streaks|"
        "My document has sat in the print queue for an hour|The copier shows an error and beeps",
    ),
    "payroll": (
        "Answers questions on salary, payslips and tax deductions",
        "Where is my payslip?|Change my bank account for salary|Why was more tax deducted?",
        "Send me my payslips for this year|My overtime was not paid in June|"
        "When does the bonus reach my bank?|I earned less this month than the last",
    ),
    "contracts": (
        "Drafts and reviews contracts and non-disclosure agreements",
        "Review this supplier contract|Draft an NDA|When does the lease agreement end?",
        "We need an NDA for a new partner|Is this liability clause acceptable to us?|"
        "Check the notice period in the hosting contract|A customer wants to amend our terms",
    ),
    "laptops": (
        "Repairs and replaces laptops, screens and keyboards",
        "My laptop does not start|Order a second screen|The battery drains in an hour",
        "I spilled coffee on my keyboard|My computer is very slow and gets hot|"
        "A new hire needs a laptop by Friday|The monitor flickers when it is docked",
    ),
    "travel": (
        "Books flights, trains and hotels, and helps with visas",
        "Book a flight to Lisbon|Find a hotel near the fair|Do I need a visa for India?",
        "Move my flight to Thursday evening|I need somewhere to stay in Berlin for two nights|"
        "Get me a train ticket to Lyon|My passport expires just before the trip",
    ),
    "meetings": (
        "Schedules meetings and reserves rooms",
        "Reserve a room for ten people|Find a time for the team meeting|Cancel tomorrow's review",
        "Schedule a meeting with the design team|Is the big conference space free at three?|"
        "Push our weekly catch-up back by an hour|Put a call with the auditors in my calendar",
    ),
}
OPENINGS = ("", "", "Hello. ", "Quick one: ", "Could you help? ")


def card(name, description, examples):
    skill = {"id": name, "name": name, "description": description, "tags": [], "examples": examples}
    return {"name": name, "description": description, "protocolVersion": "0.3.0", "skills": [skill]}


def help_desk():
    """The cards, and the texts in a fixed random order."""
    cards = [card(name, about, shown.split("|")) for name, (about, shown, _) in DESKS.items()]
    requests = [text for _, _, sent in DESKS.values() for text in sent.split("|")]
    texts = ["".join(parts) for parts in itertools.product(OPENINGS, requests)]
    random.Random(0).shuffle(texts)
    return cards, texts


def labelled_set(folder):
    """The same from one of `bench.routing`'s sets."""
    rows = map(json.loads, (folder / "dev.jsonl").read_bytes().splitlines())
    texts = [row["text"] for row in rows if row["agent"]]
    random.Random(0).shuffle(texts)
    return json.loads((folder / "agents.json").read_bytes()), texts
