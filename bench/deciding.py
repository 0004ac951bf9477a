"""`decide` among many agents, beside JamJet's default strategy."""

import itertools
import random
import time
from collections import defaultdict
from statistics import median

from bench import peers
from bench.system import driver
from bench.tables import table
from routebook.routing.decide import decide
from routebook.routing.registry import Registry
from routebook.routing.state import State
from routebook.schemas.agents import Agent, Card, Skill, default_uri
from routebook.schemas.choices import Fit, Match, Observations, Request

SIZES = (10, 100, 1000, 5000)
GRADES = ("low", "medium", "high")

# For each: the skill that the task requires.
PEER = "JamJet: one in ten has the required skill"
PEER_CASES = {PEER: "rare", "JamJet: all have it": "common"}


def by_skill(skill):
    return Request(required_skills=(skill,), has_text=False), Observations()


def by_text(skill):
    return Request(), Observations(Match("words/1", (Fit("agent-0", skill, 8000),)))


# For each: the request, what was observed, and the agents that are down.
OURS = "Routebook: one in ten has the required skill"
CASES = {
    OURS: (*by_skill("rare"), {}),
    "Routebook: all have it": (*by_skill("common"), {}),
    "Routebook: all have it, and one is down": (*by_skill("common"), {"agent-1": 0}),
    "Routebook: the text fits one agent's skill": (*by_text("own-0"), {}),
    "Routebook: the text fits a skill that all offer": (*by_text("common"), {}),
}


def make_agents(count):
    chance = random.Random(count)
    for number in range(count):
        name = f"agent-{number}"
        skills = ["common", f"own-{number}", "usual" if number % 10 else "rare"]
        yield Agent(
            name=name,
            uri=default_uri(name),
            url="http://127.0.0.1:1",
            card=Card(name, skills=tuple(map(Skill, skills))),
            cost_class=chance.choice(GRADES),
            latency_class=chance.choice(GRADES),
        )


def as_the_peer_has(agent):
    classes = {"cost_class": agent.cost_class, "latency_class": agent.latency_class}
    return {"uri": agent.uri, "skills": [skill.id for skill in agent.all_skills], **classes}


def microseconds(agents, request, observed, down, seconds):
    """An outcome follows each decision, so the ranking never stands still."""
    state = State(registry=Registry(1, {agent.name: agent for agent in agents}), down=down)
    kept = state.registry.settings.rules.history_kept
    decide(state, "the first, which builds the revision's indexes", request, observed)
    began, count = time.process_time(), 0
    while (spent_s := time.process_time() - began) < seconds:
        for number in range(count, count + 20):
            choice = decide(state, f"task-{number}", request, observed)
            state.history.add(choice.agent, number % 20 != 0, kept)
        count += 20
    return 1e6 * spent_s / count


def race(rounds, seconds):
    """CPU microseconds a decision, by case and number of agents."""
    runs = defaultdict(list)
    with driver(peers.command("jamjet_strategy")) as (ask, _):
        for _, size in itertools.product(range(rounds), SIZES):
            agents = list(make_agents(size))
            shown = list(map(as_the_peer_has, agents))
            for name, skill in PEER_CASES.items():
                runs[name, size].append(ask(agents=shown, skill=skill, seconds=seconds))
            for name, case in CASES.items():
                runs[name, size].append(microseconds(agents, *case, seconds))
    return {key: median(values) for key, values in runs.items()}


def details(figures):
    rows = ([name, *(figures[name, size] for size in SIZES)] for name in PEER_CASES | CASES)
    return table(["CPU µs a decision", *(f"{size:,} agents" for size in SIZES)], rows)
