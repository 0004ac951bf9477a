"""What `replay --what-if` and `apply --dry-run` share."""

from msgspec.structs import replace

from routebook.cli.printing import one_line, print_table, say, warn
from routebook.cli.sources import print_caveats, print_problems
from routebook.cli.spreadsheets import csv_printer
from routebook.client.configs import with_live_cards
from routebook.replay.proposal import propose
from routebook.replay.sources import Source
from routebook.replay.what_if import WhatIfReport
from routebook.replay.wording import NO_AGENT
from routebook.routing.registry import Registry
from routebook.schemas.control import Apply
from routebook.schemas.subjects import split_id


async def registry_for(source: Source, config: Apply) -> Registry:
    """Return the registry that `config` would give. Only cards in no log or file are fetched."""
    proposal = await propose(source, config)
    if not all(agent.card for agent in proposal.config.agents):
        config, unread = await with_live_cards(proposal.config, proposal.latest)
        for agent, problem in unread.items():
            warn(one_line(f'The card of {agent} is unknown ({problem}); give it as card = "FILE".'))
        proposal = replace(proposal, config=config)
    return proposal.registry


def print_what_if(report: WhatIfReport, *, list_moved: bool = False) -> None:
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
    for move in report.moves if list_moved else ():
        say("\n" + one_line(f"From {move.origin or NO_AGENT} to {move.destination or NO_AGENT}:"))
        say("\n".join(f"  {one_line(task_id)}" for task_id in move.task_ids))
    print_problems(report.problems)
    print_caveats(report.caveats)


def print_moved_csv(report: WhatIfReport) -> None:
    """Print a row for each task that would have moved. The summary goes to standard error."""
    print_rows = csv_printer(("task_id", "producer", "from", "to"))
    for move in report.moves:
        ids = map(split_id, move.task_ids)
        print_rows((own_id, producer, move.origin, move.destination) for producer, own_id in ids)
    for line in (report.summary, *report.unknowns, *report.problems, *report.caveats):
        warn(one_line(line))
