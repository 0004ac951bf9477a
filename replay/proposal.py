"""Turns a configuration file into the registry that a what-if tries."""

from msgspec import Struct
from msgspec.structs import replace

from routebook.replay.log_scan import LogScan
from routebook.replay.sources import LiveLog, Source
from routebook.routing.registry import Registry
from routebook.routing.revisions import applied
from routebook.schemas.agents import Agent, Card
from routebook.schemas.control import Apply
from routebook.schemas.events import AgentRegistered
from routebook.store.states import load_state


class Proposal(Struct, frozen=True):
    latest: Registry  # at the end of the log
    config: Apply

    @property
    def registry(self) -> Registry:
        """The registry to try. The file replaces all agents and routes, unless it names no agent.

        A section of settings that the file leaves out stays as it is.
        """
        config, settings = self.config, self.latest.settings
        whole = replace(
            config,
            prune=bool(config.agents),
            matcher=config.matcher or settings.matcher,
            storage=config.storage or settings.storage,
            rules=config.rules or settings.rules,
        )
        return applied(self.latest, whole)


async def propose(source: Source, config: Apply) -> Proposal:
    """Return the proposal. An agent without a card gets the last one logged for its address."""
    cards: dict[tuple[str, str], Card] = {}

    def remember(agent: Agent) -> None:
        if agent.card:
            cards[agent.name, agent.url] = cards["", agent.url] = agent.card

    def completed(agent: Agent) -> Agent:
        known = cards.get((agent.name, agent.url)) or cards.get(("", agent.url))
        return replace(agent, card=agent.card or known)

    latest = (await load_state(source.bus)).registry if isinstance(source, LiveLog) else None
    for agent in latest.agents.values() if latest else ():
        remember(agent)
    if latest is None or not all(completed(agent).card for agent in config.agents):
        scan = await LogScan.begin(source)
        await scan.run({AgentRegistered: lambda event: remember(event.agent)})
        latest = scan.state.registry
    return Proposal(latest, replace(config, agents=tuple(map(completed, config.agents))))
