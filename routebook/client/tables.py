"""Reads the rows of a CSV, xlsx or JSON Lines file, as people save it."""

import codecs
import csv
import io
import json
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar
from xml.parsers import expat

import msgspec

from routebook.schemas.errors import InvalidInput
from routebook.schemas.limits import MIB

T = TypeVar("T")

LINE_BYTES = 16 * MIB
FILE_BYTES = 1024 * MIB  # of a table; for xlsx, once it is unpacked

_HEADER_WITHIN_ROWS = 30
_SHEET_ROWS = 1_048_576  # the most that xlsx allows
_DELIMITERS = ",;\t|"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

_Cells = tuple[str, Sequence[object]]  # a row's place in its file, and its values
_SheetRow = tuple[int, list[object]]  # a row's number, and its values


class Row(NamedTuple):
    place: str  # such as "line 7"
    values: dict[str, object]  # by the names that the caller asked for
    fault: str | None = None  # why the row cannot be read


class _Merge(NamedTuple):
    """A range of merged cells. Rows count from 1, and columns from 0."""

    top: int
    bottom: int
    columns: range


def name_of(path: str | Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def read_lines(path: str | Path, parse: Callable[[bytes], T]) -> Iterator[T]:
    """Parse each line of a JSON Lines file that is not blank; `-` is standard input.

    A ValueError or msgspec error from `parse` becomes an InvalidInput that names the line.
    """
    with _opened(path) as file:
        for number, line in _json_lines(file, name_of(path)):
            try:
                yield parse(line)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise InvalidInput(f"{name_of(path)}, line {number}: {error}") from None


def read_table(
    path: str | Path, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Row]:
    """Yield the named columns of each row that is not blank; `-` is standard input.

    The header is the first row that has the required names, in any letter case.
    """
    name, columns = name_of(path), _Columns(required, optional)
    with _opened(path) as file:
        data = file.read(FILE_BYTES + 1)
    if len(data) > FILE_BYTES:
        raise InvalidInput(f"{name} is larger than 1 GiB; split it")
    if data.startswith(_OLD_EXCEL):
        raise InvalidInput(f"{name} is an xls file or has a password; save it as xlsx or CSV")
    if data.startswith(b"PK\x03\x04"):
        return _xlsx_rows(data, name, columns)
    start = data[:1024].removeprefix(codecs.BOM_UTF8).lstrip()
    if name.lower().endswith(_JSON_SUFFIXES) or start.startswith(b"{"):
        return _json_rows(data, name, columns)
    return _csv_rows(data, name, columns)


def _opened(path: str | Path) -> "nullcontext[IO[bytes]] | IO[bytes]":
    return nullcontext(sys.stdin.buffer) if str(path) == "-" else Path(path).open("rb")


def _spelling(name: object) -> str:
    return " ".join(str(name).replace("_", " ").split()).casefold().lstrip("\ufeff")


class _Columns:
    """Finds the wanted columns in a header, and picks them from the rows below it."""

    def __init__(self, required: Sequence[str], optional: Sequence[str]) -> None:
        self.required = required
        self._wanted = {_spelling(name): name for name in (*optional, *required)}
        self._widest: list[str] = []  # the likeliest header so far, for the error message

    def find(self, header: Iterable[object]) -> list[tuple[str, int]]:
        """Return each wanted name that the header has, with its index."""
        spelled = enumerate(map(_spelling, header))
        return [(self._wanted[name], index) for index, name in spelled if name in self._wanted]

    def skip_to_header(self, rows: Iterator[_Cells | _SheetRow]) -> Sequence[object] | None:
        for _, cells in islice(rows, _HEADER_WITHIN_ROWS):
            if set(self.required) <= dict(self.find(cells)).keys():
                return cells
            filled = [str(cell).strip() for cell in cells if not _is_blank(cell)]
            self._widest = max(self._widest, filled, key=len)
        return None

    def pick(self, header: Sequence[object], rows: Iterator[_Cells], name: str) -> Iterator[Row]:
        found = self.find(header)
        if twice := _repeated(found):
            raise InvalidInput(f'{name} has two columns named "{twice}"; rename one')
        width = 1 + max(index for column, index in found if column in self.required)
        for place, cells in rows:
            if cells == header:  # pasted exports repeat it
                continue
            values = {c: cells[i] if i < len(cells) else None for c, i in found}
            if all(map(_is_blank, values.values())) and all(map(_is_blank, cells)):
                continue
            fault = None
            if len(cells) < width:  # `eval` would take the missing agent for "none"
                fault = "it has fewer cells than the header"
            elif not all(map(_is_blank, cells[len(header) :])):
                fault = "it has more cells than the header"
            yield Row(place, {c: "" if v is None else v for c, v in values.items()}, fault)

    def of_object(self, place: str, fields: object) -> Row:
        """Pick the columns from a line of JSON Lines."""
        if not isinstance(fields, dict):
            return Row(place, {}, "it is not a JSON object")
        found, cells = self.find(fields), list(fields.values())
        values = {column: cells[index] for column, index in found}
        if twice := _repeated(found):
            return Row(place, {}, f'it has two fields named "{twice}"; rename one')
        absent = next((column for column in self.required if column not in values), None)
        return Row(place, values, absent and f"Object missing required field `{absent}`")

    def missing(self, name: str) -> InvalidInput:
        wanted = " and ".join(f'"{column}"' for column in self.required)
        wanted = f"the column{'s' * (len(self.required) > 1)} {wanted}"
        if not self._widest:
            return InvalidInput(f"{name} has no rows; it needs {wanted}")
        has = ", ".join(f'"{cell[:40]}"' for cell in self._widest[:30])
        return InvalidInput(
            f"{name} has no header with {wanted}; it has {has}. "
            "Name the columns with --text-column and --agent-column, or in Python with "
            "text_column and agent_column"
        )


def _repeated(found: list[tuple[str, int]]) -> str | None:
    last = dict(found)
    return next((column for column, index in found if last[column] != index), None)


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _json_lines(file: IO[bytes], name: str) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(iter(lambda: file.readline(LINE_BYTES + 1), b""), 1):
        content = line.removeprefix(codecs.BOM_UTF8).strip()
        if len(line) > LINE_BYTES:
            fault = "it is longer than 16 MiB; put one JSON object on each line"
        elif line.startswith(_UTF_16):
            fault = "the file is UTF-16; save it as UTF-8"
        elif content == b"{" or content.startswith(b"["):
            fault = "put one whole JSON object on each line, in no list"
        elif b"}\r{" in content:
            fault = "its lines end in CR alone; save it with LF or CRLF"
        else:
            if content:
                yield number, content
            continue
        raise InvalidInput(f"{name}, line {number}: {fault}")


def _json_rows(data: bytes, name: str, columns: _Columns) -> Iterator[Row]:
    # Python writes an empty cell of a data frame as NaN.
    decode = json.JSONDecoder(parse_constant=lambda _: "").decode
    for number, line in _json_lines(io.BytesIO(data), name):
        place = f"line {number}"
        try:
            fields = decode(line.decode())
        except UnicodeDecodeError:
            yield Row(place, {}, "it is not UTF-8; save the file as UTF-8")
        except json.JSONDecodeError as error:
            yield Row(place, {}, f"it is not JSON ({error.msg}: column {error.colno})")
        except (ValueError, RecursionError):
            yield Row(place, {}, "it has too long a number, or is nested too deeply")
        else:
            yield columns.of_object(place, fields)


def _csv_rows(data: bytes, name: str, columns: _Columns) -> Iterator[Row]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(
            f'{name}, line {line}: it is not UTF-8; save the file as "CSV UTF-8" or as xlsx'
        ) from None
    csv.field_size_limit(max(csv.field_size_limit(), LINE_BYTES))
    for delimiter in _DELIMITERS:
        # Leniently at first: under a wrong delimiter, quotes are in the wrong places.
        if columns.skip_to_header(_csv_cells(text[:MIB], name, delimiter, strict=False)):
            rows = _csv_cells(text, name, delimiter, strict=True)
            return columns.pick(columns.skip_to_header(rows) or (), rows, name)
    raise columns.missing(name)


def _csv_cells(text: str, name: str, delimiter: str, *, strict: bool) -> Iterator[_Cells]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(f"{name}, line {line}: its quotes do not pair up ({error})") from None


def _xlsx_rows(data: bytes, name: str, columns: _Columns) -> Iterator[Row]:
    """Read every visible sheet that has the columns."""
    has_header = False
    for sheet, where in _xlsx_sheets(data, name):
        stored = _xlsx_cells(sheet, name)
        if header := columns.skip_to_header(stored):
            has_header = True
            wanted = {index: column in columns.required for column, index in columns.find(header)}
            shown = _fill_merged(stored, _xlsx_merges(sheet, name), wanted)
            rows = ((f"{where}row {number}", cells) for number, cells in shown)
            # In a sheet, neither a note beside the table nor an empty cell shifts the others.
            yield from (row._replace(fault=None) for row in columns.pick(header, rows, name))
    if not has_header:
        raise columns.missing(name)


def _xlsx_sheets(data: bytes, name: str) -> Iterator[tuple[Any, str]]:
    """Yield each visible sheet, with the words that name it in a row's place."""
    import openpyxl  # type: ignore[import-untyped]

    with _reading_xlsx(name):
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).filelist) > FILE_BYTES:
            raise ValueError("it unpacks to more than 1 GiB")
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    with closing(book):
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            yield sheet, f"sheet {sheet.title}, " if len(book.worksheets) > 1 else ""


def _xlsx_cells(sheet: Any, name: str) -> Iterator[_SheetRow]:
    from openpyxl.utils.escape import unescape  # type: ignore[import-untyped]

    def text_of(cell: str) -> str:
        """Undo escapes such as _x000D_. Some exporters write an emoji as two of them."""
        return str(unescape(cell)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    sheet.reset_dimensions()  # some exporters state a wrong size
    filled = ((n, cells) for n, cells in enumerate(sheet.values, 1) if cells or n > _SHEET_ROWS)
    while True:
        with _reading_xlsx(name):
            number, cells = next(filled, (0, ()))
            if number > _SHEET_ROWS:
                raise ValueError(f"a sheet has over {_SHEET_ROWS:,} rows")
        if not number:
            return
        yield number, [text_of(c) if isinstance(c, str) else c for c in cells]


def _xlsx_merges(sheet: Any, name: str) -> list[_Merge]:
    """Read the merged ranges from the sheet's XML: openpyxl's streaming mode leaves them out."""
    from openpyxl.utils import range_boundaries  # type: ignore[import-untyped]

    merges = []

    def on_element(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith(" mergeCell"):
            left, top, right, bottom = range_boundaries(attributes["ref"])
            merges.append(_Merge(int(top), int(bottom), range(left - 1, right)))

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = on_element
    with _reading_xlsx(name), sheet._get_source() as xml:
        parser.ParseFile(xml)
    return merges


def _fill_merged(
    rows: Iterator[_SheetRow], merges: list[_Merge], wanted: dict[int, bool]
) -> Iterator[_SheetRow]:
    """Give each wanted cell of a merged range the value that the range shows.

    `wanted` has the index of each column, and whether it is required.
    """
    ahead = sorted(merges, key=lambda merge: merge.top, reverse=True)
    latest: dict[int, tuple[_Merge, object]] = {}  # by column: a range, and its value
    for number, cells in rows:
        while ahead and ahead[-1].top <= number:
            merge = ahead.pop()
            value = _cell(cells, merge.columns.start) if merge.top == number else None
            latest |= {index: (merge, value) for index in wanted if index in merge.columns}
        shown = {i: value for i, (merge, value) in latest.items() if number <= merge.bottom}
        from_above = {index for index in shown if latest[index][0].top < number}
        if from_above and all(_is_blank(_cell(cells, i)) for i in wanted.keys() - from_above):
            if all(index in from_above for index, required in wanted.items() if required):
                continue  # the row above goes on
            shown = {}  # a blank row stays blank
        for index, value in shown.items():
            cells += [None] * (index + 1 - len(cells))
            cells[index] = value
        yield number, cells


def _cell(cells: Sequence[object], index: int) -> object:
    return cells[index] if index < len(cells) else None


@contextmanager
def _reading_xlsx(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and other parts not read
            yield
    except Exception as error:  # openpyxl passes on the errors of zipfile and of the XML parser
        raise InvalidInput(f"{name} cannot be read as xlsx: {error}") from None
