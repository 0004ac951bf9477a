"""`routebook explain`."""

from routebook.cli.options import NATS, Json, Nats
from routebook.cli.printing import one_line, print_json, print_table, say
from routebook.cli.sources import (
    From,
    open_source,
    print_caveats,
    print_problems,
    reading,
    suggesting_from,
)
from routebook.replay import explain as explaining
from routebook.replay.attempts import LEGEND, ExplainedAttempt
from routebook.replay.explain import Explanation
from routebook.replay.receipts.reader import ReceiptFile, is_receipt
from routebook.replay.wording import utc
from routebook.schemas.errors import InvalidInput
from routebook.schemas.task_lists import RelatedTask
from routebook.schemas.tasks import check_id

_COLUMNS = {
    "composite": "composite",
    "capability_fit": "capability",
    "cost_fit": "cost",
    "latency_fit": "latency",
    "trust_compatibility": "trust",
    "historical_performance": "history",
}


async def explain(
    task_id: str | None = None, /, *, file: From = None, json: Json = False, nats: Nats = NATS
) -> int:
    """Tell why a task went where it did, and what would have sent it elsewhere.

    routebook explain ticket-7
    routebook explain ticket-7 --from audit.jsonl

    Parameters
    ----------
    task_id
        The task's id. If several producers have used it, write it as @PRODUCER::ID.
        With --from a receipt, it may be left out.
    """
    if task_id is None:
        if not (file and is_receipt(file)):
            raise InvalidInput("name the task's id, as in `routebook explain ticket-7`")
        task_id = ReceiptFile(file.read_bytes()).receipt.task
    else:
        check_id(task_id)
    with suggesting_from(task_id, file):
        async with (
            open_source(file, nats, or_receipt=True) as source,
            reading(source, "Reading") as progress,
        ):
            explanation = await explaining.explain(source, task_id, progress)
    (print_json if json else print_explanation)(explanation)
    return 0 if explanation.ok else 1


def print_explanation(explanation: Explanation) -> None:
    say(one_line(explanation.summary))
    if explanation.producer:
        say(one_line(f"Sent by {explanation.producer}."))
    if explanation.erased:
        say("Its content has been erased.")
    elif explanation.text:
        say(f"Text: {one_line(explanation.text, 300)}")
    if explanation.unknown_names:
        names = one_line(", ".join(explanation.unknown_names), 300)
        say(f"Names in it that were not configured: {names}")
    if explanation.error and explanation.status != "unroutable":  # which the attempt below explains
        say(f"Error: {one_line(f'{explanation.error.message} ({explanation.error.code})', 1000)}")
    if late := explanation.late_answer:
        say(f"The agent answered after that ({late.status}): {one_line(late.text, 300)}")
    if explanation.waiting:
        say(one_line(f"Still open: {explanation.waiting.reason}."))
    for attempt in explanation.attempts:
        _print_reason(attempt, is_numbered=len(explanation.attempts) > 1)
    if explanation.remedy:
        say("\n" + one_line(explanation.remedy, 1000))
    for attempt in explanation.attempts:
        _print_attempt(attempt)
    if any(attempt.decision.scores for attempt in explanation.attempts):
        say()
        print_table(("Score", "Meaning, from 0 to 1"), list(LEGEND.items()))
    _print_related("Turns of its conversation", explanation.related.turns, explanation.task_id)
    _print_related("The original and its reruns", explanation.related.retries, explanation.task_id)
    if explanation.timeline:
        say()
        rows = [(utc(step.time), step.position, step.what) for step in explanation.timeline]
        print_table(("Time", "Position", "What happened"), rows)
    print_problems(explanation.problems)
    print_caveats(explanation.caveats)


def _print_related(heading: str, tasks: list[RelatedTask], own_id: str) -> None:
    if tasks:
        say()
        marks = {own_id: f"{own_id} (this task)"}
        rows = [
            (marks.get(t.task_id, t.task_id), utc(t.received_at), t.agent, t.status) for t in tasks
        ]
        print_table((heading, "Received", "Agent", "Status"), rows)


def _print_reason(attempt: ExplainedAttempt, is_numbered: bool) -> None:
    say(f"\nWhy, at attempt {attempt.decision.attempt}:" if is_numbered else "\nWhy:")
    for sentence in attempt.reason:
        say(f"  {one_line(sentence, 1000)}")
    if example := attempt.example:
        text = one_line(example.text, 300)
        say(f'  The example closest in wording is "{text}", {one_line(example.origin)}.')


def _print_attempt(attempt: ExplainedAttempt) -> None:
    decision = attempt.decision
    facts = [
        utc(decision.time) if decision.time else "",
        f"route {decision.route}",
        f"revision {decision.revision}",
    ]
    say("\n" + one_line(f"Attempt {decision.attempt}: {', '.join(facts)}"))
    verdict = f"Method {decision.method}, confidence {decision.confidence:.2f}."
    for line in (f"{decision.reasoning} {verdict}", *attempt.consulted):
        say(one_line(line))
    if attempt.words:
        label = "The cause" if decision.method.endswith("_failed") else "In its words"
        say(f"{label}: {one_line(attempt.words, 1000)}")
    if attempt.asked:
        say(one_line(f"Asked for {'; '.join(attempt.asked)}."))
    _print_scores(attempt)
    _print_rejections(attempt)
    if runner_up := attempt.runner_up:
        say("\n" + one_line(runner_up.heading))
        for claim in runner_up.would_have_won:
            say(f"  - {one_line(claim)}")
    if not attempt.differences:
        return say("\nRecomputed from the log, the decision is the same.")
    say("\nDIVERGED: recomputed from the log, the decision is not the same.")
    for difference in attempt.differences:
        say(f"  {one_line(difference)}")
    return None


def _print_scores(attempt: ExplainedAttempt) -> None:
    if not attempt.decision.scores:
        return
    rows: list[list[str | None]] = [
        [
            score.agent + " *" * (score.agent == attempt.decision.selected_agent),
            _fit(attempt.text_fits.get(score.agent)),
            *(f"{getattr(score, field):.3f}" for field in _COLUMNS),
        ]
        for score in attempt.decision.scores
    ]
    if set(attempt.weights.values()) - {1.0}:
        rows.append(["(weight)", "", "", *(f"{weight:g}" for weight in attempt.weights.values())])
    say()
    print_table(("Candidate", "text fit", *_COLUMNS.values()), rows)


def _print_rejections(attempt: ExplainedAttempt) -> None:
    if attempt.rejections:
        say()
        rows = [
            (r.agent, _fit(r.text_fit), r.why + f" ({r.reason})" * (r.why != r.reason))
            for r in attempt.rejections
        ]
        print_table(("Rejected", "text fit", "Reason"), rows)
    if attempt.relevant_from is not None:
        say(f"An agent needed a text fit of {attempt.relevant_from:.3f} to be relevant.")
    if attempt.unlisted_rejections > 0:
        counts = attempt.decision.rejected_counts.items()
        say(f"Rejected in all: {', '.join(f'{number:,} {reason}' for reason, number in counts)}")


def _fit(fit: float | None) -> str | None:
    return None if fit is None else f"{fit:.3f}"
