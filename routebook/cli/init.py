"""`routebook init`."""

import asyncio
import re
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal
from urllib.parse import urlsplit

from cyclopts import Parameter
from msgspec.structs import replace

from routebook.agents.addresses import shown
from routebook.cli.options import NATS, Json, Nats
from routebook.cli.printing import one_line, print_json, say, warn
from routebook.schemas.agents import Agent, Card, default_uri
from routebook.schemas.config import config_toml, parse_agent
from routebook.schemas.errors import InvalidConfig, InvalidInput
from routebook.schemas.rules import Settings

if TYPE_CHECKING:
    from routebook.agents.errors import CardProblem

PATIENCE_S = 5
_RETRY_S = 0.25
_NAME_CHARS = 60
_COMMENT_CHARS = 98
_HEADING = """\
# Each agent's card gives its description and skills. An agent may also have cost_class and
# latency_class ("low", "medium" or "high"), trust_domain, concurrency, timeout and token_env.
"""


async def init(
    urls: list[str],
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")] = Path("routebook.toml"),
    force: bool = False,
    token_env: str | None = None,
    cloud: Literal["aws", "google"] | None = None,
    ca_file: Path | None = None,
    json: Json = False,
    nats: Annotated[Nats, Parameter(show=False)] = NATS,
) -> int:
    """Write a first configuration from running agents. It needs no server.

    routebook init http://localhost:9001 http://localhost:9002

    Parameters
    ----------
    urls
        Each agent's address, or that of its card.
    output
        The file to write.
    force
        Replace that file if it exists.
    token_env
        The variable that holds a bearer token, which all of these agents are sent.
    cloud
        Sign in with this vendor's default credentials. AgentCore and Vertex hosts imply it.
    ca_file
        The certificate of the private CA that signed theirs.
    """
    from routebook.agents.checkup import routing_advice

    if output.is_file() and output.stat().st_size and not force:
        raise InvalidInput(
            f"{output} exists; name another file with -o, or replace it with --force"
        )
    access = {"token_env": token_env, "cloud": cloud, "ca_file": ca_file}
    options: dict[str, object] = {key: value for key, value in access.items() if value}
    wanted = {agent.url.rstrip("/"): agent for agent in (_agent_at(url, options) for url in urls)}
    unnamed = [replace(agent, name=url) for url, agent in wanted.items()]
    found, problems = await _read_cards(unnamed)
    if problems:
        for problem in problems.values():
            warn(one_line(f"error: {problem}"))
        warn(f"{output} was not written.")
        return 1
    agents = _named(found)
    for agent in agents:
        if advice := routing_advice(agent):
            warn(one_line(f"note: {agent.name}: {advice}"))
    text = "\n".join([_HEADING, *map(_table, agents)])
    output.write_text(text, encoding="utf-8")
    if json:
        print_json({"file": str(output), "agents": {agent.name: agent.url for agent in agents}})
    else:
        say(text, end="")
        warn(f"\nWrote {output}. Next: routebook up -c {shlex.quote(str(output))}")
    return 0


async def _read_cards(agents: list[Agent]) -> tuple[tuple[Agent, ...], dict[str, "CardProblem"]]:
    """Read the cards, and wait briefly for agents that are down: they may be starting."""
    from routebook.agents.cards import CardFetcher

    give_up_at, announced = time.monotonic() + PATIENCE_S, False
    async with CardFetcher() as fetcher:
        found, problems = await fetcher.load(agents)
        while problems and all(p.down for p in problems.values()) and time.monotonic() < give_up_at:
            if not announced:
                addresses = one_line(", ".join(map(shown, problems)))
                warn(f"Waiting up to {PATIENCE_S} s for {addresses}...")
                announced = True
            await asyncio.sleep(_RETRY_S)
            found, problems = await fetcher.load(found)
    return found, problems


def _agent_at(url: str, options: dict[str, object]) -> Agent:
    try:
        return parse_agent("new", {"url": url if "://" in url else f"http://{url}", **options})
    except InvalidConfig as error:
        raise InvalidInput(str(error).replace("agents.new.", "")) from None


def _named(agents: tuple[Agent, ...]) -> list[Agent]:
    """Name each agent after its card, in a form that is easy to type."""
    named: dict[str, Agent] = {}
    for agent in agents:
        words = re.findall(r"\w+", (agent.card or Card()).name.lower())
        words = words or re.findall(r"\w+", urlsplit(agent.url).netloc)
        name = stem = "-".join(words)[:_NAME_CHARS]
        copies = 1
        while name in named:
            copies += 1
            name = f"{stem}-{copies}"
        named[name] = replace(agent, name=name, uri=default_uri(name))
    return list(named.values())


def _table(agent: Agent) -> str:
    card = agent.card or Card()
    skills = ", ".join(skill.id for skill in card.skills)
    comments = filter(None, [card.description, skills and f"Skills: {skills}"])
    lines = [f"# {one_line(comment, _COMMENT_CHARS)}\n" for comment in comments]
    return "".join(lines) + config_toml([agent], [], Settings())
