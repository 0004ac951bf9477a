"""`routebook history`."""

import msgspec

from routebook.cli.options import NATS, Json, Nats
from routebook.cli.printing import one_line, print_json, say
from routebook.cli.sources import From, open_source, print_caveats, print_problems, reading
from routebook.replay import history as revisions
from routebook.replay.history import Revision
from routebook.replay.wording import utc
from routebook.routing.differences import Edit

_SIGNS = {"added": "+", "changed": "~", "removed": "-"}


async def history(*, file: From = None, json: Json = False, nats: Nats = NATS) -> int:
    """List each revision of the agents and routes: who made it, when, why, and what changed.

    routebook history
    routebook history --from audit.jsonl
    """
    async with open_source(file, nats) as source, reading(source, "Reading") as progress:
        found = await revisions.history(source, progress)
    if json:
        print_json(found)
    else:
        for number, revision in enumerate(found.revisions):
            say("\n" * (number > 0), end="")
            _print_revision(revision)
        if not found.revisions:
            say("No revision was read." if found.caveats else "No configuration has been applied.")
        if found.requests:
            say("\nOther requests by authenticated users:")
        for call in found.requests:
            about = " ".join(filter(None, (call.verb, call.task_id, call.agent)))
            say("  " + one_line(f"{utc(call.time)}  {call.caller}: {about}"))
        print_problems(found.problems)
        print_caveats(found.caveats)
    return 0 if found.ok else 1


def _print_revision(revision: Revision) -> None:
    proof = "authenticated" if revision.authenticated else "self-declared"
    author = f"by {revision.by} ({proof})" if revision.by else "author not given"
    say(one_line(f"Revision {revision.revision}, {utc(revision.time)}, {author}"))
    if revision.message:
        say(f"  Why: {one_line(revision.message)}")
    if not revision.changes:
        say("  Nothing changed.")
    for change in revision.changes:
        say(f"  {_SIGNS[change.action]} {change.kind} {one_line(change.name)}")
        if change.action == "added":
            for line in _summary(change.edits):
                say(f"      {one_line(line)}")
            continue
        for edit in change.edits:
            say("      " + one_line(f"{edit.field}: {_shown(edit.before)} -> {_shown(edit.after)}"))


def _summary(edits: list[Edit]) -> list[str]:
    """Describe a new agent or route. Of a card, only the skills are shown; --json has it all."""
    lines = [f"{e.field}: {_shown(e.after)}" for e in edits if not e.field.startswith("card.")]
    skills = [e.after for e in edits if e.field == f"card.skills.{e.after}.id"]
    return lines + [f"card.skills: {_shown(skills)}"] * bool(skills)


def _shown(value: object) -> str:
    return "(none)" if value is None else msgspec.json.encode(value).decode()
