"""`routebook report`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from routebook.cli.options import NATS, Checkpoints, Json, Nats
from routebook.cli.printing import one_line, print_json, say
from routebook.cli.sources import From, open_source, reading
from routebook.cli.what_if import registry_for
from routebook.client.configs import read_config
from routebook.replay.drafts import check_folder, draft_of, refuse_hyphen
from routebook.replay.trusted import read_trusted
from routebook.schemas.errors import InvalidInput
from routebook.schemas.tasks import check_id
from routebook.services.web.console.report import MOST_TASKS, audit, page

_SIGNATURE = b'<meta name="generator" content="routebook report">'


async def report(
    output: Annotated[Path, Parameter(name="FILE")],
    /,
    *,
    tasks: Annotated[list[str] | None, Parameter(name="--task")] = None,
    what_if: Path | None = None,
    key: str | None = None,
    checkpoints: Checkpoints = None,
    with_content: bool = False,
    file: From = None,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Write the audit as one HTML page with charts, which needs no server or other file.

    routebook report audit.html
    routebook report audit.html --from audit.jsonl --checkpoint checkpoint.json

    Parameters
    ----------
    output
        Where to write. An earlier report there is replaced.
    tasks
        The id of a task to explain; up to 100. Default: the latest that each method decided.
    what_if
        A configuration file. The page shows which past tasks it would have moved.
    key
        A public key that you trust, in hex or in a file.
    checkpoints
        A file of one or more checkpoints, kept earlier. It exposes a rewritten or shortened log.
    with_content
        Also show the explained tasks' text, and LLMs' words. Erasure cannot reach such a page.
    """
    _check_output(output)
    task_ids = [check_id(task_id) for task_id in tasks or ()]
    if len(task_ids) > MOST_TASKS:
        raise InvalidInput(f"--task is given {len(task_ids):,} times; the limit is {MOST_TASKS}")
    trusted, kept = read_trusted(key, checkpoints)
    config = read_config(what_if) if what_if else None
    async with open_source(file, nats) as source:
        if with_content and not source.has_content:
            raise InvalidInput(f"{file} holds no content; make it with `export --with-content`")
        other = await registry_for(source, config) if config else None
        stage = partial(reading, source)
        found = await audit(
            source, stage, key=trusted, checkpoints=kept, other=other, task_ids=task_ids
        )
    origin, other_name = file.name if file else "the live log", what_if.name if what_if else None
    html = page(found, origin=origin, other_name=other_name, with_content=with_content)
    with draft_of(output, 0o600 if with_content else 0o666) as draft:
        size_bytes = draft.write_bytes(html.encode(errors="replace"))
    verdict, replayed = found.verification.verdict, found.replayed
    if json:
        outcome = {"ok": found.ok, "verdict": verdict}
        counts = {"checked": replayed.checked, "diverged": replayed.diverged}
        print_json({"file": str(output), "size_bytes": size_bytes, **outcome, **counts})
    else:
        say(one_line(f"Wrote {output}: {size_bytes:,} bytes."))
        say(f"{replayed.summary}\nThe log is {verdict}.")
    return 0 if found.ok else 1


def _check_output(path: Path) -> None:
    """Refuse to replace a file that is not a report, such as an audit file named by mistake."""
    refuse_hyphen(path)
    check_folder(path)
    if path.is_file():
        with path.open("rb") as file:
            if not (start := file.read(200)) or _SIGNATURE in start:
                return
    if path.exists():
        raise InvalidInput(
            f"{path} exists and is not a report; name the page to write, "
            "and give an audit file with --from"
        )
