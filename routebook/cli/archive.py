"""`routebook archive`."""

from routebook.broker.connection import open_bus
from routebook.cli.options import NATS, Json, Nats
from routebook.cli.printing import one_line, print_json, say, warn
from routebook.cli.sources import reading
from routebook.replay import archiving
from routebook.replay.sources import LiveLog
from routebook.replay.wording import count
from routebook.schemas.clock import parse_moment


async def archive(
    destination: str,
    /,
    *,
    before: str,
    with_content: bool = False,
    drop_content: bool = False,
    json: Json = False,
    nats: Nats = NATS,
) -> None:
    """Move the old part of the log out of NATS. It is safe to interrupt and to run again.

    routebook archive /srv/archive --before 90d --with-content
    routebook archive s3://audit/routebook --before 2030-01-01 --drop-content

    Open tasks and learned examples stay, and an archived id never runs again.

    Parameters
    ----------
    destination
        A folder, or s3://BUCKET/PREFIX. Give the same one each time.
    before
        Archive what was logged before this time: an age (90d), a date, or an RFC 3339 time.
    with_content
        Move the finished tasks' messages, Results and LLMs' words to the archive too.
    drop_content
        Delete them permanently. Their decisions still replay and verify.
    """
    moment = parse_moment(before)
    async with open_bus(nats.settings) as bus, reading(LiveLog(bus), "Archiving") as progress:
        done = await archiving.archive(
            bus,
            destination,
            moment,
            with_content=with_content,
            drop_content=drop_content,
            progress=progress,
        )
    if json:
        print_json(done)
    elif done.segments:
        moved = f"{count(done.batches, 'batch', 'batches')} of the log"
        content = "with" if with_content else "and deleted"
        tasks = f"the content of {count(done.tasks, 'finished task')}"
        say(f"Archived {moved}, {content} {tasks}.")
    elif done.position:
        say("Nothing more was logged before that time.")
    else:
        say("Nothing was logged before that time, so the archive is empty.")
    if not json and done.position:
        holds = f"positions 1 to {done.position:,}, in {done.size_bytes:,} bytes"
        say(one_line(f"{done.location} holds {holds}."))
    if done.coordinator_problem:
        warn(
            f"The coordinator says that {done.coordinator_problem}. Until it can be, archived "
            "tasks cannot be erased, and get no receipt."
        )
