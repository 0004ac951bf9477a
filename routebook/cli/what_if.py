"""What `replay --what-if` and `apply --dry-run` share."""

from msgspec.structs import replace

from routebook.cli.printing import one_line, print_table, say, warn
from routebook.cli.sources import print_caveats, print_problems
from routebook.client.configs import with_live_cards
from routebook.replay.proposal import propose
from routebook.replay.sources import Source
from routebook.replay.what_if import WhatIfReport
from routebook.replay.wording import NO_AGENT
from routebook.routing.registry import Registry
from routebook.schemas.control import Apply


async def registry_for(source: Source, config: Apply) -> Registry:
    """Return the registry that `config` would give. Only cards in no log or file are fetched."""
    proposal = await propose(source, config)
    if not all(agent.card for agent in proposal.config.agents):
        config, unread = await with_live_cards(proposal.config, proposal.latest)
        for agent, problem in unread.items():
            warn(one_line(f'The card of {agent} is unknown ({problem}); give it as card = "FILE".'))
        proposal = replace(proposal, config=config)
    return proposal.registry


def print_what_if(report: WhatIfReport) -> None:
    say("\n".join([report.summary, *report.unknowns]))
    if report.moves:
        say()
        rows = [
            (
                move.origin or NO_AGENT,
                move.destination or NO_AGENT,
                f"{move.count:,}",
                ", ".join(example.task_id for example in move.examples),
                move.examples[0].reason,
            )
            for move in report.moves
        ]
        print_table(("From", "To", "Tasks", "For example", "Why the first moved"), rows)
    print_problems(report.problems)
    print_caveats(report.caveats)
