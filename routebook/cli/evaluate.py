"""`routebook eval`."""

import asyncio
import difflib
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter, validators

from routebook.cli.files import read_lines
from routebook.cli.options import Json
from routebook.cli.printing import one_line, print_json, print_table, progress_bar, say, warn
from routebook.client.configs import read_config, with_live_cards
from routebook.matching.matcher import Matcher
from routebook.matching.models import NO_MODELS, Models, ModelUnavailable, load_models
from routebook.replay import evaluate as evaluation
from routebook.replay.evaluate import Case, Evaluation
from routebook.routing.registry import Registry
from routebook.routing.revisions import applied
from routebook.schemas.errors import InvalidConfig, InvalidInput, NotFound
from routebook.schemas.rules import Matching
from routebook.schemas.subjects import DEFAULT_ROUTE

_ROW = '{"text": "...", "agent": "NAME"}, with "agent": null where none fits'
_NONE = "(none)"


def evaluate(
    cases: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    config: Annotated[Path, Parameter(alias="-c")] = Path("routebook.toml"),
    route: str = DEFAULT_ROUTE,
    min_accuracy: Annotated[
        float | None, Parameter(validator=validators.Number(gte=0, lte=1))
    ] = None,
    json: Json = False,
) -> int:
    """Measure routing on labelled tasks. No server runs; no agent gets a task; no LLM is asked.

    Parameters
    ----------
    cases
        JSON Lines of {"text": "...", "agent": "NAME"}; the agent is null where none fits.
        - is standard input.
    config
        The agents and routes. Cards come from their files, or else from the running agents.
    route
        The route that the tasks are sent on.
    min_accuracy
        Exit with status 1 below this accuracy, from 0 to 1.
    """
    registry = _read_registry(config)
    if route not in registry.routes:
        raise NotFound(f'{config} has no route "{route}"; it has {", ".join(registry.routes)}')
    rows = list(read_lines(cases, lambda line: _parse_case(line, registry)))
    if not rows:
        raise InvalidInput(f"{cases} has no rows; write one on each line, as {_ROW}")
    with progress_bar("Reading the cards", None):
        matcher = Matcher(registry.agents.values(), _model(registry.settings.matcher))
    with progress_bar("Routing", len(rows)) as advance:
        report = evaluation.evaluate(registry, route, matcher, rows, advance)
    if json:
        print_json(report)
    else:
        _print(report)
    if min_accuracy is not None and (report.accuracy or 0) < min_accuracy:
        warn(f"the accuracy is below {min_accuracy:g}")
        return 1
    return 0


def _read_registry(path: Path) -> Registry:
    config = read_config(path)
    if not config.agents:
        raise InvalidConfig(f"{path} has no agents; add them, or run `routebook init URL...`")
    problems: dict[str, str] = {}
    if not all(agent.card for agent in config.agents):
        config, problems = asyncio.run(with_live_cards(config, Registry()))
    registry = applied(Registry(), config)
    for name, problem in problems.items():
        agent = registry.agents[name]
        if not (agent.skills or agent.examples):
            raise InvalidConfig(f'agents.{name} has no card: {problem}; or set card = "FILE"')
        warn(f"{name} is matched on its configured skills and examples alone: {problem}")
    return registry


def _parse_case(line: bytes, registry: Registry) -> Case:
    try:
        case = msgspec.json.decode(line, type=Case)
    except msgspec.DecodeError as error:
        raise ValueError(f"{error}; a row is {_ROW}") from None
    if not case.text.strip():
        raise ValueError("its text is empty")
    if not case.agent or case.agent in registry.agents:
        return Case(case.text, case.agent or None)
    nearest = difflib.get_close_matches(case.agent, registry.agents, 1, cutoff=0)[0]
    raise ValueError(f'no agent is named "{one_line(case.agent, 80)}"; the nearest is "{nearest}"')


def _model(setting: Matching) -> Models:
    try:
        return load_models(setting)
    except ModelUnavailable as error:
        warn(f"{error}; routing on words alone")
        return NO_MODELS


def _print(report: Evaluation) -> None:
    in_scope = f"of {report.rows - report.out_of_scope_rows:,} rows with an agent"
    for label, share, remark in (
        ("Accuracy", report.accuracy, f"{in_scope} went to it"),
        ("Refusals", report.refusal_rate, "of those went to none, and count as wrong"),
        (
            "Out of scope",
            report.out_of_scope_recall,
            f"of {report.out_of_scope_rows:,} rows with no agent were refused",
        ),
        ("Near ties", report.tie_rate, "of all rows would go to a tiebreaker"),
    ):
        if share is not None:
            say(f"{label:<14}{share:>6.1%} {remark}")
    say(f"{'CPU time':<14}{report.us_per_task:>6,.0f} µs a task, with {report.matcher}")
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
