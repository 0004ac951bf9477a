"""`routebook route`."""

import sys
from typing import Annotated

from cyclopts import Parameter

from routebook.cli.options import NATS, ConfigFile, Json, Nats
from routebook.cli.printing import one_line, print_json, print_table, say
from routebook.schemas.control import Previewed
from routebook.schemas.limits import MESSAGE_BYTES
from routebook.schemas.subjects import DEFAULT_ROUTE


async def route(
    text: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    config: ConfigFile = None,
    route: str = DEFAULT_ROUTE,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Say where a text would go, and why. Nothing is sent or logged, and no LLM is asked.

    routebook route "I was charged twice" -c routebook.toml

    The exit status is 1 if no agent fits.

    Parameters
    ----------
    text
        The task's text; - reads it from standard input.
    config
        Route by this file, with no server. Without it, the running Routebook is asked.
    route
        The route that the task would be sent on.
    """
    if text == "-":
        text = sys.stdin.buffer.read(MESSAGE_BYTES + 1).decode("utf-8-sig", "replace")
    if config:
        from routebook.client.router import Router

        previewed = Router.from_config(config).preview(text, route=route)
    else:
        async with nats.connect() as book:
            previewed = await book.preview(text, route=route)
    if json:
        print_json(previewed.decision)
    else:
        _print(previewed)
    return 0 if previewed.decision.selected_agent or previewed.decision.method == "split" else 1


def _print(previewed: Previewed) -> None:
    decision = previewed.decision
    if decision.selected_agent:
        doubt = ", which is unsure" if decision.unsure else ""
        say(one_line(f"{decision.selected_agent} (confidence {decision.confidence:.2f}{doubt})"))
    say(one_line(decision.reasoning))
    if previewed.would_ask_strategy:
        say(f"The strategy {previewed.would_ask_strategy} would be asked, and could overrule this.")
    if previewed.would_ask_llm:
        say(one_line(f"The LLM would be asked about {', '.join(previewed.would_ask_llm)}."))
    composites = {score.agent: f"{score.composite:.2f}" for score in decision.scores}
    if names := list(dict.fromkeys([*composites, *previewed.rejected])):
        say()
        print_table(
            ("agent", "fit to the text", "score", "left out because"),
            (
                (
                    name,
                    f"{previewed.text_fits.get(name, 0):.2f}",
                    composites.get(name),
                    previewed.rejected.get(name, "").replace("_", " ") or None,
                )
                for name in names
            ),
        )
