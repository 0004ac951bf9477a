"""A help desk's morning, in which every kind of event and every method occurs.

Its text is model-written.
"""

from msgspec.structs import replace

from routebook.routing.inputs import Cancellation, ReviewGiven, Tick
from routebook.schemas import events
from routebook.schemas.agents import Agent, Card, Skill, default_uri
from routebook.schemas.choices import Advice, Review, Tokens, Verdict
from routebook.schemas.control import Apply
from routebook.schemas.dispatch import LEASE_MS, Heartbeat
from routebook.schemas.messages import Remote
from routebook.schemas.rules import Matching, Route, Rules, Tiebreaker

REFUND = "Refund a duplicate charge on my invoice"
PARCEL = "Track my parcel, the delivery is late"
PASSWORD = "Reset my password, I cannot sign in"
WORDS = "The premium desk handles disputed charges."

_REFUNDS = Skill("refunds", "Refunds", "Refunds charges and corrects invoices", (), (REFUND,))
_TRACKING = Skill("tracking", "Tracking", "Finds parcels and late deliveries", (), (PARCEL,))
_ACCOUNTS = Skill("accounts", "Accounts", "Resets passwords and unlocks sign in", (), (PASSWORD,))


def agent(name, description, *skills, **settings):
    card = Card(description, description, skills)
    return Agent(name=name, uri=default_uri(name), url="http://127.0.0.1:9", card=card, **settings)


AGENTS = (
    agent("billing", "Billing desk", _REFUNDS, cost_class="low", latency_class="high"),
    agent("premium", "Premium billing desk", _REFUNDS, cost_class="high", latency_class="medium"),
    agent("shipping", "Shipping desk", _TRACKING),
    agent("shipping-2", "Shipping desk", _TRACKING),
    agent("accounts", "Accounts desk", _ACCOUNTS, trust_domain="internal"),
)
ROUTES = (
    Route("careful", tiebreaker=Tiebreaker(threshold=5_000)),
    Route("custom", strategy="by-region"),
    Route("catch-all", fallback="accounts"),
    Route("splitting", split=True),
    Route("reviewed", on_unsure="review", learn=False),
)
CONFIG = Apply(AGENTS, ROUTES, Matching("none"), prune=True, by="support", message="First desks")


def open_desk(scribe):
    scribe.step(CONFIG)
    scribe.join("dispatcher-1")
    scribe.commit()


def tell(scribe):
    open_desk(scribe)
    _methods(scribe)
    scribe.snapshot()
    scribe.sign()
    _troubles(scribe)
    _reviews(scribe)
    _split(scribe)
    scribe.rotate_key()
    scribe.snapshot()
    _afterwards(scribe)
    scribe.send("still-open", PASSWORD)
    return scribe.sign()


def _methods(scribe):
    scribe.run("plain", REFUND)
    scribe.run("pinned", PARCEL, agent="premium")
    scribe.run("nobody", "Zebra quilting jamboree")
    scribe.run("caught", "Zebra quilting jamboree", route="catch-all")
    scribe.run("secret", PASSWORD, trust_domain="internal", required_skills=["Accounts"])
    scribe.run("new-skill", REFUND, required_skills=["chargebacks"])

    def picks(want):
        note = scribe.note("tie", WORDS)
        return Verdict(want.among, "premium", None, want.tiebreaker.model, Tokens(310, 24), note)

    scribe.run("tie", REFUND, route="careful", llm=picks)
    scribe.run("no-key", REFUND, route="careful", llm=lambda w: Verdict(w.among, failure="no_key"))
    advice = Advice((("premium", 9_000), ("billing", 4_000)))
    scribe.run("advised", REFUND, route="custom", strategy=advice)
    scribe.run("unadvised", REFUND, route="custom", strategy=Advice(failure="timeout"))

    scribe.send("turn-1", PASSWORD, conversation="ticket-7")
    scribe.report("turn-1", "accepted", remote := Remote("a2a-task-1", "a2a-context-1"))
    scribe.now += 1000
    scribe.send("turn-2", "The work one", conversation="ticket-7")
    scribe.step(events.RequestUpdated(scribe.now, "turn-2", scribe.state.tasks["turn-2"].request))
    scribe.finish("turn-1", "input_required", "Which account?", remote)
    scribe.finish("turn-2", "input_required", "Which office?", remote)
    digest = scribe.keys.conversation("ticket-7")
    scribe.step(events.QuestionCanceled(scribe.now, "turn-2", digest, "accounts"))
    scribe.commit()

    scribe.run("failure", PARCEL, "failed", agent="shipping-2")
    scribe.step(Apply(rules=Rules(explore_one_in=1), by="support", message="Explore at each turn"))
    scribe.run("explored", PARCEL)
    scribe.step(Apply(rules=Rules(), by="support", message="Explore as usual"))


def _troubles(scribe):
    scribe.send("declined", REFUND)
    scribe.report("declined", "declined")
    scribe.finish("declined")

    scribe.send("outage", PARCEL)
    absent = scribe.state.tasks["outage"].agent
    scribe.report("outage", "unreachable")
    scribe.finish("outage")
    scribe.step(events.AgentCameUp(scribe.now, absent))

    scribe.step(events.AgentPaused(scribe.now, "accounts"))
    scribe.step(events.Requested(scribe.now, "pause", "ops", agent="accounts"))
    scribe.send("canceled", PASSWORD)
    scribe.step(Cancellation("canceled"))
    scribe.finish("canceled")
    scribe.step(events.AgentResumed(scribe.now, "accounts"))

    scribe.send("orphan", PASSWORD)
    scribe.now += LEASE_MS + 1
    scribe.step(Tick())
    scribe.step(events.LeaderChanged(scribe.now, "leader-2"))
    scribe.join("dispatcher-2")
    scribe.finish("orphan", "unknown")

    scribe.send_bytes("garbled", b"\xff not a task")
    scribe.finish("garbled")
    scribe.send("plain", REFUND)
    scribe.finish("stray")


def _reviews(scribe):
    for task_id, choice in (("approved", "accounts"), ("denied", None)):
        scribe.send(task_id, "Zebra quilting jamboree", route="reviewed")
        scribe.step(ReviewGiven(task_id, Review(choice, "kim", authenticated=True)))
        scribe.finish(task_id)


def _split(scribe):
    scribe.send("both", f"{PASSWORD}. {PARCEL}", route="splitting")
    for part, text in enumerate((PASSWORD, PARCEL), 1):
        scribe.send(f"part-{part}", text, route="splitting", origin=("both", part))
        scribe.finish(f"part-{part}")
    scribe.finish("both")


def _afterwards(scribe):
    scribe.run("misrouted", "Refund the postage of my parcel")
    scribe.teach("misrouted", "shipping", "billing")
    scribe.run("taught", "Refund the postage of my parcel")
    scribe.step(events.ExamplesImported(scribe.now, "tickets.csv", "ab" * 32, 2, "support"))
    scribe.step(events.ExamplesForgotten(scribe.now, ("ab" * 32,), by="support"))
    scribe.run("private", f"{REFUND} for my medical bill")
    scribe.erase("private")
    scribe.send("taught", "My own words under a used id", user_id="ada")
    scribe.erase_duplicate("taught")
    cheaper = replace(AGENTS[1], cost_class="medium")
    agents = (AGENTS[0], cheaper, AGENTS[2], AGENTS[4])
    routes = tuple(route for route in ROUTES if route.name != "catch-all")
    message = "Close the second shipping desk"
    scribe.step(replace(CONFIG, agents=agents, routes=routes, by="finance", message=message))
    scribe.step(Heartbeat(scribe.dispatcher, 1000))
    scribe.run("later", REFUND)
