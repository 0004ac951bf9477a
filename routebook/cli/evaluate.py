"""`routebook eval`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from routebook.cli.options import Json
from routebook.cli.printing import (
    json_line,
    one_line,
    print_json,
    print_table,
    progress_bar,
    say,
    warn,
)
from routebook.client import evaluation
from routebook.client.configs import read_config
from routebook.client.evaluation import Evaluation
from routebook.client.labelled import LabelledReader
from routebook.client.local_registry import registry_of
from routebook.client.local_routing import LocalRouting
from routebook.replay.drafts import check_folder, draft_of, refuse_hyphen
from routebook.replay.wording import count
from routebook.routing.preview import check_route
from routebook.schemas.errors import InvalidInput
from routebook.schemas.subjects import DEFAULT_ROUTE

_NONE = "(none)"


def evaluate(
    cases: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    config: Annotated[Path, Parameter(alias="-c")] = Path("routebook.toml"),
    route: str = DEFAULT_ROUTE,
    learn: list[Path] | None = None,
    rows: Path | None = None,
    text_column: str = "text",
    agent_column: str = "agent",
    skip_bad_rows: bool = False,
    min_accuracy: Annotated[
        float | None, Parameter(validator=validators.Number(gte=0, lte=1))
    ] = None,
    json: Json = False,
) -> int:
    """Measure routing on labelled tasks. No server runs; no agent gets a task; no LLM is asked.

    routebook eval cases.csv
    routebook eval this-month.xlsx --learn last-year.xlsx --text-column Subject --agent-column Team

    Parameters
    ----------
    cases
        CSV, xlsx or JSON Lines, with the columns text and agent; - is standard input. The agent is
        empty where none fits, and a list where the text asks for several. Turns of a conversation
        also have conversation, and may have reply and asks.
    config
        The agents and routes. Cards come from their files, or else from the running agents.
    route
        The route that the tasks are sent on.
    learn
        First learn from this file of other labelled tasks. It can be repeated.
    rows
        Write what became of each case to this file, as JSON Lines.
    text_column
        The column with the task's text.
    agent_column
        The column with the right agent.
    skip_bad_rows
        Name the rows that cannot be used, and go on without them.
    min_accuracy
        Exit with status 1 below this accuracy, from 0 to 1.
    """
    if rows:
        _check_output(rows, [Path(cases), config, *(learn or ())])
    registry = registry_of(read_config(config), warn)
    check_route(registry, route)
    on_bad_row = (lambda problem: warn(f"skipped {problem}")) if skip_bad_rows else None
    reader = LabelledReader(registry.agents, text_column, agent_column, on_bad_row)
    labelled = reader.cases(cases)
    routing = LocalRouting(evaluation.showing_near_ties(registry, route), warn)
    if examples := [example for path in learn or () for example in reader.examples(path)]:
        with progress_bar("Learning", len(examples)) as advance:
            routing.learn(examples, advance)
        learned = {text for text, _ in examples}
        if seen := sum(case.text in learned for case in labelled):
            warn(f"{seen:,} of the cases are also among the examples, which inflates the figures")
    with progress_bar("Routing", len(labelled)) as advance:
        report, routed = evaluation.evaluate(routing, route, labelled, advance)
    if rows:
        with draft_of(rows, 0o600) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(json_line(row) + "\n" for row in routed)
    if json:
        print_json(report)
    else:
        _print(report)
    if min_accuracy is not None and (report.accuracy or 0) < min_accuracy:
        warn(f"the accuracy is below {min_accuracy:g}")
        return 1
    return 0


def _check_output(output: Path, inputs: list[Path]) -> None:
    refuse_hyphen(output)
    check_folder(output)
    if output.exists() and (not output.is_file() or output.resolve() in map(Path.resolve, inputs)):
        raise InvalidInput(f"--rows would replace {output}; choose another name")


def _print(report: Evaluation) -> None:
    in_scope, out_of_scope = report.rows - report.out_of_scope_rows, report.out_of_scope_rows
    for label, share, remark in (
        ("Accuracy", report.accuracy, f"of {count(in_scope, 'row')} with an agent went to it"),
        ("Refusals", report.refusal_rate, "of those went to none, and count as wrong"),
        (
            "Out of scope",
            report.out_of_scope_recall,
            f"of {count(out_of_scope, 'row')} with no agent went to none",
        ),
        ("Several agents", report.all_agents_found, "of the rows with several had all found"),
        ("Conversations", report.conversations_right, "were right in every turn"),
        ("Unsure", report.unsure_rate, "of all rows are below the route's min_confidence"),
        ("Near ties", report.tie_rate, "of all rows would go to a tiebreaker"),
        ("Calibration", report.calibration_error, "is the mean gap of confidence from accuracy"),
    ):
        if share is not None:
            say(f"{label:<14}{share:>7.1%} {remark}")
    say(f"{'CPU time':<14}{report.us_per_task:>7,.0f} µs a task, with {report.matcher}")
    say("\nWhat each min_confidence would do")
    print_table(
        ("min_confidence", "unsure", "right among the sure", "sure and wrong"),
        (
            (
                each.min_confidence,
                f"{each.unsure:.1%}",
                None if each.accuracy_of_sure is None else f"{each.accuracy_of_sure:.1%}",
                f"{each.wrong_and_sure:.1%}",
            )
            for each in report.thresholds
        ),
    )
    if report.confusions:
        say("\nMost confused")
        print_table(
            ("expected", "selected", "rows", "for example"),
            (
                (
                    each.expected or _NONE,
                    each.selected or _NONE,
                    each.count,
                    one_line(each.example, 70),
                )
                for each in report.confusions
            ),
        )
    if report.overlaps:
        say("\nCards that overlap")
        print_table(
            ("agent", "also fits", "fit", "on its card"),
            (
                (*each.agents, f"{each.fit:.2f}", one_line(each.text, 70))
                for each in report.overlaps
            ),
        )
