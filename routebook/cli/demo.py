"""`routebook demo`."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators
from msgspec.structs import replace

from routebook.cli.explain import print_explanation
from routebook.cli.options import Json
from routebook.cli.printing import console, print_json, print_table, say
from routebook.cli.replay import print_replay
from routebook.schemas.errors import InvalidInput

if TYPE_CHECKING:
    from routebook.services.demo.scenario import DemoReport, DemoRequest

OPENING = """\
Routebook sends each task to the AI agent that fits it, and can show why.
Starting a throw-away NATS server, a coordinator, a dispatcher and two A2A agents..."""

CLOSING = """\
Everything has been stopped and removed. To go on, with these agents or your own:

  terminal 1   routebook demo --agents
  terminal 2   routebook init http://127.0.0.1:9001 http://127.0.0.1:9002
               routebook up -c routebook.toml
  terminal 3   routebook send "Uploads are slow since Monday"

The demo matched on words alone, to need no download. `up` adds a small sentence model."""


async def demo(
    *,
    agents: bool = False,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65534))] = None,
    json: Json = False,
) -> int:
    """Route, deliver, explain and replay some tasks on a throw-away server.

    It needs no API key and no network, and leaves nothing behind.

    Parameters
    ----------
    agents
        Only run the demo's two agents, on ports 9001 and 9002, until stopped.
    port
        With --agents, the first agent's port; the second takes the next. 0 takes free ones.
    """
    if port is not None and not agents:
        raise InvalidInput("--port goes with --agents")
    if agents:
        from routebook.services.demo.__main__ import run_agents

        await (run_agents() if port is None else run_agents(port=port))
        return 0
    if not json:
        say(OPENING)
    from routebook.services.demo.scenario import run_demo

    report = await run_demo()
    (print_json if json else _print_outcome)(report)
    return 0 if report.ok else 1


def _print_outcome(report: "DemoReport") -> None:
    from routebook.services.demo.netops import AGENTS

    *_, routed, unrelated = report.requests

    _heading("1. Two agents publish their cards")
    say("That is all that Routebook knows of them: there are no routing rules and no LLM.")
    for agent in AGENTS:
        say(f"\n{agent.name} at {report.agents[agent.name]}")
        say(f"  {agent.description}")
        say(f"  Skills: {', '.join(skill['name'] for skill in agent.skills)}")

    _heading("2. Requests are published to NATS, and routed by their text")
    print_table(("Task", "Request", "Went to"), map(_row, report.requests))

    _heading("3. The agent's answer comes back whole", f'routebook send "{routed.text}"')
    say(routed.result.text)

    _heading("4. Why did it go there?", f"routebook explain {routed.result.task_id}")
    print_explanation(routed.explanation)

    _heading("5. And why did this one go nowhere?", f"routebook explain {unrelated.result.task_id}")
    print_explanation(replace(unrelated.explanation, timeline=[]))

    _heading("6. Each decision is made again from the log, and compared", "routebook replay")
    print_replay(report.replay)

    _heading("Your turn" if report.ok else "Something above went wrong")
    say(CLOSING)


def _row(request: "DemoRequest") -> tuple[str, str, str]:
    result = request.result
    outcome = result.agent or "no agent"
    if result.status != "completed":
        outcome += f": {result.status}"
    return result.task_id, request.text, outcome + ("" if request.is_as_expected else " (WRONG)")


def _heading(title: str, command: str | None = None) -> None:
    screen = console()
    screen.print(f"\n{title}\n{'─' * len(title)}", style="bold cyan")
    if command:
        screen.print(f"$ {command}\n", style="green")
