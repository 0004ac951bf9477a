"""One reader serves `learn` and `eval`, and takes a ticket export as people save it."""

import io
import zipfile

import openpyxl
import pytest

from routebook.client.labelled import LabelledCase, LabelledReader
from routebook.schemas.errors import InvalidInput

AGENTS = {"billing", "it_helpdesk", "7"}
ROWS = [("Refund, please", "billing"), ('My "PC"\nis dead', "it_helpdesk"), ("Grüße", None)]
CSV = 'text,agent\n"Refund, please",billing\n"My ""PC""\nis dead",it_helpdesk\nGrüße,none\n'


@pytest.fixture
def saved(tmp_path):
    def save(content, name="tickets.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n") + "\r\n,\r\n",
        "Tickets of May\n\n" + CSV.replace("text,agent", " Text ,AGENT"),
        'sep=;\nid;agent;text\n1;Billing;Refund, please\n2;IT Helpdesk;"My ""PC""\nis dead"\n'
        "id;agent;text\n3;None;Grüße",
        'text\tagent\nRefund, please\tbilling\n"My ""PC""\nis dead"\tit_helpdesk\nGrüße\tnone',
        '{"Text": "Refund, please", "agent": "billing", "id": 1}\n\n'
        '{"text": "My \\"PC\\"\\nis dead", "agent": "it_helpdesk"}\n'
        '{"text": "Grüße", "agent": null}',
    ],
)
def test_every_spelling_gives_the_same_rows(saved, content):
    assert LabelledReader(AGENTS).examples(saved(content)) == ROWS


def test_a_workbook_gives_the_rows_of_each_sheet_that_has_the_columns(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for title, rows in (("May", ROWS[:2]), ("June", [(404, 7)])):
        sheet = book.create_sheet(title)
        for row in (["Export"], [], [None, "Subject", "Team"], *([None, *row] for row in rows)):
            sheet.append(row)
    book.save(tmp_path / "tickets.xlsx")
    reader = LabelledReader(AGENTS, "subject", "team")
    assert reader.examples(tmp_path / "tickets.xlsx") == [*ROWS[:2], ("404", "7")]


def test_each_bad_row_is_named_and_can_be_skipped(saved):
    path = saved(CSV + "Help,\nHi, you,billing\n,billing\nPay,biling\n")
    with pytest.raises(InvalidInput) as refusal:
        LabelledReader(AGENTS).examples(path)
    problems = str(refusal.value).splitlines()
    assert [problem.removeprefix(f"{path}, ") for problem in problems] == [
        'line 6: its agent is empty; write "none" if no agent should take it',
        "line 7: it has more cells than the header",
        "line 8: its text is empty",
        'line 9: no agent is named "biling"; the nearest is "billing"',
    ]
    skipped = []
    assert LabelledReader(AGENTS, on_bad_row=skipped.append).examples(path) == ROWS
    assert skipped == problems


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("Subject,Team\na,b", 'it has "Subject", "Team". Name the columns with --text-column'),
        ("text,agent,Agent\na,b,c", 'two columns named "agent"'),
        ('text,agent\n"open,billing\nnext,billing', "line 2: its quotes do not pair up"),
        (CSV.encode("cp1252"), "line 5: it is not UTF-8"),
        (b"PK\x03\x04 cut short", "cannot be read as xlsx"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(saved, content, message):
    with pytest.raises(InvalidInput, match=message):
        LabelledReader(AGENTS).examples(saved(content))


def test_cases_have_lists_and_turns(saved):
    path = saved('text,agent,conversation,reply,asks\na,"billing, 7",,,\nb,,c1,Which?,TRUE\n')
    assert LabelledReader(AGENTS).cases(path) == [
        LabelledCase("a", ("billing", "7")),
        LabelledCase("b", (), "c1", "Which?", asks=True),
    ]


def test_json_that_python_wrote_from_a_data_frame_has_empty_cells(saved):
    line = '{"text": "a", "agent": "billing", "conversation": NaN, "hours": Infinity}'
    assert LabelledReader(AGENTS).cases(saved(line)) == [LabelledCase("a", ("billing",))]


def test_a_list_of_agents_is_read_in_any_spelling(saved):
    path = saved("text,agent\na,Billing; IT Helpdesk")
    assert LabelledReader(AGENTS).cases(path) == [LabelledCase("a", ("billing", "it_helpdesk"))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,agent\nMy PC\nis dead,it_helpdesk", "line 2: it has fewer cells than the header"),
        ('{"text": "a", "Text": "b", "agent": null}', 'two fields named "text"'),
        ('{"text": "a\\ud83d", "agent": null}', "half of a character"),
        ('{"text": "a", "agent": null}\n7', "line 2: it is not a JSON object"),
    ],
)
def test_a_case_that_could_be_misread_is_refused(saved, content, message):
    with pytest.raises(InvalidInput, match=message):
        LabelledReader(AGENTS).cases(saved(content))


def workbook(*rows, merged=()):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(file)
    return file.getvalue()


def test_an_emoji_that_a_workbook_has_as_two_escapes_is_one_character(saved):
    path = saved(workbook(["text", "agent"], ["Thanks _xD83D__xDE00_", "billing"]), "t.xlsx")
    assert LabelledReader(AGENTS).examples(path) == [("Thanks \U0001f600", "billing")]


def test_a_row_far_past_the_end_of_a_sheet_is_refused(tmp_path):
    original = zipfile.ZipFile(io.BytesIO(workbook(["text", "agent"], ["a", "billing"])))
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w") as copy:
        for name in original.namelist():
            copy.writestr(name, original.read(name).replace(b'row r="2"', b'row r="99999999999"'))
    with pytest.raises(InvalidInput, match="over 1,048,576 rows"):
        LabelledReader(AGENTS).examples(tmp_path / "t.xlsx")


def test_a_merged_agent_counts_for_each_row_that_it_spans(saved):
    rows = [["text", "agent"], ["a", "billing"], ["b"], [], ["c"], ["d", 7], ["e"], ["f", "none"]]
    path = saved(workbook(*rows, merged=["B6:C7", "B2:B5"]), "t.xlsx")
    expected = [*((text, "billing") for text in "abc"), ("d", "7"), ("e", "7")]
    reader = LabelledReader(AGENTS)
    assert reader.cases(path) == [
        *(LabelledCase(text, (agent,)) for text, agent in expected),
        LabelledCase("f", ()),
    ]
    assert reader.examples(path) == [*expected, ("f", None)]


def test_a_merged_cell_ends_with_its_last_row(saved):
    rows = [["conversation", "text", "agent"], ["x", "a", "billing"], [None, "b"], [None, "c"]]
    path = saved(workbook(*rows, merged=["A2:A3", "C2:C3"]), "t.xlsx")
    assert LabelledReader(AGENTS).cases(path) == [
        LabelledCase("a", ("billing",), "x"),
        LabelledCase("b", ("billing",), "x"),
        LabelledCase("c", ()),
    ]


def test_a_header_or_a_ticket_that_is_merged_over_two_rows_counts_once(saved):
    header = [["text", "agent", "notes"], [None, None, "by date"]]
    ticket = [["a", "billing", "opened"], [None, None, "closed"]]
    path = saved(workbook(*header, *ticket, merged=["A1:A2", "B1:B2", "A3:A4", "B3:B4"]), "t.xlsx")
    assert LabelledReader(AGENTS).cases(path) == [LabelledCase("a", ("billing",))]


def test_a_heading_that_is_merged_across_the_table_is_not_a_case(saved):
    path = saved(workbook(["text", "agent"], ["May"], ["a", 7], merged=["A2:B2"]), "t.xlsx")
    with pytest.raises(InvalidInput, match='row 2: no agent is named "May"'):
        LabelledReader(AGENTS).cases(path)
