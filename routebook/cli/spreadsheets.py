"""Prints CSV that Excel opens correctly, and in which text stays text."""

import csv
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime

from routebook.cli.printing import plain

_CELL_CHARS = 32_000  # Excel's limit is 32,767
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet would run as a formula, or turn into a number, a date, a time or a truth value.
_is_converted = re.compile(
    r"""\s*[-=+@#'\uff1d\uff0b\uff0d\uff20]|[\t\n]|\s*(?:true|false)\s*\Z"""
    rf"|(?=\D*\d)(?:[-+.,/:%$€£¥()e\s\d]|{_MONTH}|[ap]m?\b)++\Z",
    re.IGNORECASE,
).match
_is_code = re.compile(r"[A-Za-z_]{6,}").fullmatch  # most cells, which need no closer look


def csv_printer(columns: Sequence[str]) -> Callable[[Iterable[Iterable[object]]], None]:
    """Print the header, and return a function that prints rows."""
    sys.stdout.write("\ufeff")  # without it, Excel does not read the file as UTF-8
    writer = csv.writer(sys.stdout)
    writer.writerow(columns)
    return lambda rows: writer.writerows([map(_cell, row) for row in rows])


def _cell(value: object) -> object:
    if type(value) is str and not _is_code(value):
        text = plain(value)[:_CELL_CHARS]
        return f"'{text}" if _is_converted(text) else text
    # Excel reads a time with a "T" or a zone as text.
    return value.isoformat(" ", "seconds")[:19] if type(value) is datetime else value
