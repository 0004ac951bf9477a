"""The `routebook` command: the table of commands, and the exit status for each kind of error.

A command is a function, plain or async, whose docstring is its help. It returns its exit status
(None is 0) or raises a RoutebookError. Its module is imported only when it runs.
"""

import gc
import io
import os
import sys
from typing import TYPE_CHECKING

from routebook.cli.printing import warn
from routebook.schemas.errors import InvalidInput, Refused, RoutebookError, Unreachable

if TYPE_CHECKING:
    from cyclopts import App

# heading: {command: ("module:function" in this package, summary)}
COMMANDS: dict[str, dict[str, tuple[str, str]]] = {
    "Start": {
        "demo": ("demo:demo", "See Routebook at work on a throw-away server"),
        "init": ("init:init", "Write a first configuration from running agents"),
        "up": ("up:up", "Run the services, on a NATS server of their own or on yours"),
    },
    "Tasks": {
        "send": ("send:send", "Publish a task, or a file of them, and print the answers"),
        "result": ("send:result", "Print the Result of a task that was sent earlier"),
        "watch": ("watch:watch", "Follow decisions or results"),
        "tasks": ("task_lists:tasks", "List and filter tasks, as a table, JSON or CSV"),
        "cancel": ("tasks:cancel", "Stop a task"),
        "retry": ("retry:retry", "Send a task again under a new id"),
        "feedback": ("tasks:feedback", "Record a misroute, rerun it, or teach the router"),
    },
    "Review": {
        "review": ("review:review", "List the tasks that are held for a reviewer"),
        "approve": ("review:approve", "Let a held task go, to the proposed agent or another"),
        "deny": ("review:deny", "End a held task without running it"),
    },
    "Operate": {
        "apply": ("config:apply", "Put a file's agents and routes in force"),
        "learn": ("learn:learn", "Improve routing from past tasks whose right agent is known"),
        "config": ("config:config", "Print the agents and routes in force"),
        "remove-agent": ("config:remove_agent", "Remove an agent"),
        "access": ("config:access", "Print the users of an access.toml for your own NATS server"),
        "agents": ("agents:agents", "List the agents, or check what is wrong with them"),
        "history": ("history:history", "List who changed the rules, when and why"),
        "status": ("status:status", "Show health, backlog, disk use and durability"),
        "pause": ("status:pause", "Send an agent no more tasks for now"),
        "resume": ("status:resume", "Send a paused agent tasks again"),
        "repair": ("repair:repair", "Say what is damaged; with --yes, make it safe to start again"),
    },
    "Audit": {
        "explain": ("explain:explain", "Tell why a task went where it did"),
        "replay": ("replay:replay", "Recompute past decisions, or try another configuration"),
        "export": ("proof:export", "Write the log as one audit file"),
        "receipt": ("proof:receipt", "Write the proof of one task, which shows no other"),
        "report": ("report:report", "Write the audit as one HTML page"),
        "checkpoint": ("proof:checkpoint", "Print the log's signed head and public key"),
        "verify": ("proof:verify", "Check that nothing was altered or left out"),
        "archive": ("archive:archive", "Move the old part of the log to a folder, or to S3"),
        "erase": ("tasks:erase", "Remove a task's content; its decisions still replay"),
    },
    "Tools": {
        "route": ("route:route", "Say where a text would go, and why"),
        "eval": ("evaluate:evaluate", "Measure routing on labelled tasks, with no server"),
        "fetch-models": ("models:fetch_models", "Download the matcher's models ahead of time"),
        "completion": ("completion:completion", "Print a script for tab completion in a shell"),
    },
}

INTRODUCTION = """\
Usage: routebook COMMAND [OPTIONS]

Routes each task to the AI agent that fits it best, and can show why, years later.

  routebook demo                            see Routebook at work on a throw-away server
  routebook init http://localhost:9002      write routebook.toml from running agents
  routebook up -c routebook.toml            run the services, and in another terminal:
  routebook send "Why is the VPN slow?"     route a task and print its answer
"""

CLOSING = """\
`routebook COMMAND --help` lists a command's options; `routebook --version` prints the version.
Exit status: 0 fine, 1 the check or the task failed, 2 wrong use or bad input, 3 NATS unreachable.\
"""


def main(arguments: list[str] | None = None) -> None:
    # With the default of 700, new modules and tasks in flight are scanned over and over.
    gc.set_threshold(20_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        status = _run(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again while it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except RoutebookError as error:
        warn(f"error: {error}")
        status = _exit_status(error)
    except UnicodeEncodeError:
        warn("error: an argument is not UTF-8 text")
        status = 2
    except OSError as error:
        warn(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        status = 2 if error.filename else 1
    sys.exit(status)


def build_app() -> "App":
    from cyclopts import App, Parameter

    app = App(
        "routebook",
        help_format="plaintext",
        version=_version,
        default_parameter=Parameter(negative=()),
        result_action="return_int_as_exit_code_else_zero",
        print_error=False,
        exit_on_error=False,
    )
    for commands in COMMANDS.values():
        for name, (function, _) in commands.items():
            app.command(f"{__name__}.{function}", name=name)
    return app


def _run(arguments: list[str]) -> int:
    # The overview needs only the table, so print it without importing cyclopts.
    if arguments in ([], ["--help"], ["-h"], ["help"]):
        print(_overview())
        return 0

    from cyclopts import CycloptsError

    app = build_app()
    arguments = [arguments[0].replace("_", "-"), *arguments[1:]]  # as the Python client spells it
    _import_nats_without_aiohttp(arguments)
    try:
        return int(app(arguments))
    except CycloptsError as error:
        from routebook.cli.usage import usage_message

        raise InvalidInput(usage_message(error, app, arguments)) from None
    except Refused as error:
        from routebook.broker.bus import Denied

        if not isinstance(error, Denied):
            raise
        advice = "Sign in as a user whose role allows this, with NATS_USER and NATS_PASSWORD."
        raise Refused(f"{error}\n{advice}") from None


def _overview() -> str:
    sections = [INTRODUCTION]
    for heading, commands in COMMANDS.items():
        lines = [f"  {name:<14}{summary}\n" for name, (_, summary) in commands.items()]
        sections.append(f"{heading}:\n{''.join(lines)}")
    return "\n".join([*sections, CLOSING])


def _version() -> str:
    from importlib.metadata import version

    return version("routebook")


def _exit_status(error: RoutebookError) -> int:
    if isinstance(error, InvalidInput):
        return 2
    return 3 if isinstance(error, Unreachable) else 1


def _import_nats_without_aiohttp(arguments: list[str]) -> None:
    """Import nats-py without aiohttp, unless a WebSocket URL needs it. That halves start-up."""
    given = " ".join([*arguments, os.environ.get("NATS_URL", "")]).lower()
    if "ws://" in given or "wss://" in given or "aiohttp" in sys.modules:
        return
    sys.modules["aiohttp"] = None  # type: ignore[assignment]
    try:
        import nats  # noqa: F401
    finally:
        del sys.modules["aiohttp"]
