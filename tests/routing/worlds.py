"""Small registries for `decide`, built without a log."""

from msgspec.structs import replace

from routebook.routing.decide import decide
from routebook.routing.registry import Registry
from routebook.routing.state import State
from routebook.schemas.agents import Agent, Card, Skill, default_uri
from routebook.schemas.choices import Fit, Match, Observations, Request
from routebook.schemas.rules import Route, Rules, Settings

NEVER_EXPLORES = Rules(explore_one_in=0)


def agent(name, *skills, title=None, **settings):
    """Its one skill is its name, unless others are given. Agents of one `title` are copies."""
    listed = tuple(Skill(s) if isinstance(s, str) else s for s in skills or (name,))
    settings.setdefault("card", Card(title or name, skills=listed))
    return Agent(name=name, uri=default_uri(name), url=f"http://{name}.test", **settings)


def world(*agents, rules=NEVER_EXPLORES, **route):
    routes = {"default": Route("default", **route)}
    return State(registry=Registry(1, {a.name: a for a in agents}, routes, Settings(rules=rules)))


def match(**fits):
    """Fits by skill id."""
    best_first = sorted(fits.items(), key=lambda fit: -fit[1])
    return Match("test", tuple(Fit(skill, skill, value) for skill, value in best_first))


def choose(state, fits=None, *, task="t", declined=(), advice=None, verdict=None, **request):
    observed = Observations(None if fits is None else match(**fits), advice, verdict)
    return decide(state, task, replace(Request(), **request), observed, declined)


def record(state, name, *outcomes):
    for succeeded in outcomes:
        state.history.add(name, succeeded, state.registry.settings.rules.history_kept)
