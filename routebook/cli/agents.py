"""`routebook agents`."""

from routebook.broker.connection import open_bus
from routebook.cli.options import NATS, ConfigFile, Json, Nats
from routebook.cli.printing import one_line, print_json, print_table, say
from routebook.replay.wording import count
from routebook.schemas.agents import Agent
from routebook.schemas.control import AgentStatus
from routebook.schemas.errors import Unreachable

NO_AGENTS_YET = "No agents yet; add some with `routebook init URL` and `routebook apply`."


async def agents(
    *,
    check: bool = False,
    config: ConfigFile = None,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """List the agents with their health and queues, or check what is wrong with them.

    routebook agents
    routebook agents --check
    routebook agents --check -c routebook.toml

    Parameters
    ----------
    check
        Try each agent's address, card and credentials from here, and exit with 1 if one fails.
        No task is run. Secrets are read from this shell and this machine.
    config
        Check this file's agents instead of those in force. It needs no server.
    """
    if config:
        from routebook.client.configs import read_config

        return await _check(list(read_config(config).agents), json=json)
    if check:
        return await _check(await _in_force(nats), json=json)
    async with nats.connect() as book:
        _list(await book.agents(), json=json)
    return 0


async def _in_force(nats: Nats) -> list[Agent]:
    from routebook.store.states import load_state

    try:
        async with open_bus(nats.settings) as bus:
            return list((await load_state(bus)).registry.agents.values())
    except Unreachable as error:
        hint = "To check a file's agents with no server, add -c routebook.toml"
        raise Unreachable(f"{error} ({hint})") from None


def _list(listed: list[AgentStatus], *, json: bool) -> None:
    if json:
        for agent in listed:
            print_json(agent)
        return
    if not listed:
        say(NO_AGENTS_YET)
        return
    print_table(
        ["agent", "state", "in flight", "queued", "success", "url"],
        (
            [
                agent.name,
                agent.state,
                f"{agent.in_flight}/{agent.concurrency}",
                f"{agent.queued:,}",
                f"{agent.history:.0%}",
                agent.url,
            ]
            for agent in listed
        ),
    )
    for agent in listed:
        if agent.problem:
            say(one_line(f"{agent.name}: {agent.problem}"))


async def _check(listed: list[Agent], *, json: bool) -> int:
    from routebook.agents.checkup import check_agents

    checkups = await check_agents(listed)
    if not checkups and not json:
        say(NO_AGENTS_YET)
    for checkup in checkups:
        if json:
            print_json(checkup)
            continue
        facts = [checkup.protocol, checkup.streaming and "streaming"]
        facts.append(count(len(checkup.skills), "skill"))
        verdict = checkup.problem or ", ".join(str(fact) for fact in facts if fact)
        say(f"{'ok' if checkup.ok else 'FAILED':<8}{one_line(f'{checkup.name}: {verdict}')}")
        for note in checkup.notes:
            say(f"{'':<8}note: {one_line(note)}")
    return 0 if all(checkup.ok for checkup in checkups) else 1
