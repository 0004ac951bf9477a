"""`routebook learn`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from routebook.cli.options import NATS, Json, Nats
from routebook.cli.printing import one_line, print_json, print_table, progress_bar, say, warn
from routebook.client.asynchronous import Client
from routebook.client.labelled import LabelledReader
from routebook.replay.wording import count
from routebook.schemas.control import ExampleStatus, Forgotten
from routebook.schemas.errors import InvalidInput


async def learn(
    file: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    /,
    *,
    text_column: str = "text",
    agent_column: str = "agent",
    skip_bad_rows: bool = False,
    no_wait: bool = False,
    list_: Annotated[bool, Parameter(name="--list")] = False,
    forget: bool = False,
    json: Json = False,
    nats: Nats = NATS,
) -> None:
    """Improve routing from past tasks whose right agent is known.

    routebook learn tickets.csv --text-column Subject --agent-column Team
    routebook learn --list
    routebook learn --forget tickets.csv

    Parameters
    ----------
    file
        CSV, xlsx or JSON Lines; - is standard input. If a row is bad, none is imported.
    text_column
        The column with the task's text.
    agent_column
        The column with the right agent's name, or "none" where no agent fits.
    skip_bad_rows
        Name the rows that cannot be used, and import the others.
    no_wait
        Return once the rows are stored. The matcher learns them in the background.
    list_
        Show how many examples came from each source.
    forget
        Overwrite and unlearn the examples from FILE, a source that --list shows. For any other
        file, the examples that have the text of one of its rows.
    """
    if (file is None) != list_ or (list_ and forget):
        raise InvalidInput("name a file to learn from or to --forget, or give --list alone")
    async with nats.connect() as book:
        if file is None:
            status = await book.examples()
            return print_json(status) if json else _print_sources(status)
        if forget:
            forgotten = await _forget(book, file, text_column)
            removed = count(forgotten.removed, "example")
            return print_json(forgotten) if json else say(f"Forgot {removed}.")
        with progress_bar("Reading the file", None):
            learned = await book.learn(
                file,
                text_column=text_column,
                agent_column=agent_column,
                on_bad_row=(lambda problem: warn(f"skipped {problem}")) if skip_bad_rows else None,
                wait=False,
            )
        if not no_wait:
            await _show_learning(book, learned.added)
    if json:
        return print_json(learned)
    known = f"; {learned.known:,} more were known already" if learned.known else ""
    verb = "Stored" if no_wait else "Learned"
    return say(one_line(f"{verb} {count(learned.added, 'example')} from {learned.source}{known}."))


async def _forget(book: Client, file: str, text_column: str) -> Forgotten:
    imports = {each.source: each.imports for each in (await book.examples()).sources}
    if file in imports:
        return await book.forget(file)
    if imports.get(name := Path(file).name) == 1:  # several may be files from different folders
        return await book.forget(name)
    if file == "-" or Path(file).is_file():
        return await book.forget(texts=LabelledReader((), text_column).texts(file))
    return await book.forget(file)


async def _show_learning(book: Client, total: int) -> None:
    done = 0
    with progress_bar("Learning", total) as advance:
        async for unread in book.unread_examples():
            step = max(0, total - unread - done) if unread or done else 0
            advance(step)
            done += step


def _print_sources(status: ExampleStatus) -> None:
    if status.sources:
        rows = ((each.source, f"{each.examples:,}") for each in status.sources)
        print_table(("source", "examples"), rows)
    else:
        say("There are no examples yet; import some with `routebook learn FILE`.")
    if status.expired:
        say(f"content_retention has erased {count(status.expired, 'example')} with their tasks.")
    if status.learning:
        say("The matcher is still learning the latest change.")
    for lost in (each for each in status.sources if each.lost):
        warn(one_line(f"Examples from {lost.source} are missing from NATS; import them again."))
    if status.problem:
        warn(status.problem)
