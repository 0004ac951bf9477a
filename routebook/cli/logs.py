"""The services' log on standard error: JSON lines, or plain ones on a terminal."""

import json
import logging
import re
import sys
import traceback
from datetime import UTC, datetime

from routebook.cli.printing import one_line


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # A library's arguments, and any exception's message, may quote a task or a secret.
        ours = record.name.startswith("routebook")
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage() if ours else _constant_prefix(record),
        }
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.extract_tb(error.__traceback__)[-1:]
            entry["error"] = type(error).__name__ + "".join(
                f" at {frame.filename}:{frame.lineno}" for frame in frames
            )
        if sys.stderr.isatty():
            clock = f"{datetime.fromtimestamp(record.created):%X}"
            return one_line(
                f"{clock} {entry['level']}: {entry['message']} {entry.get('error', '')}"
            )
        return json.dumps(entry)


def _constant_prefix(record: logging.LogRecord) -> str:
    """Return a library's log message up to where a value may begin, since it could be a secret."""
    prefix = re.split(r"[^\w ]", record.msg)[0].strip() if isinstance(record.msg, str) else ""
    return f"{prefix} ({record.filename}:{record.lineno})"


def start_logging(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter())
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    logging.getLogger("routebook").setLevel(level)
