import json
import socket
from types import SimpleNamespace

import msgspec
import pytest

from routebook.cli import main
from routebook.client.evaluation import calibration_error
from tests.matching.registries import DESK, agent, skill

ROWS = [
    ("I need a refund", "billing"),
    ("the app crashes", "technical"),
    ("track my parcel", "shipping"),
    ("the invoice page is blank", "technical"),  # goes to billing
    ("my package is late", "shipping"),  # refused
    ("recommend a pasta recipe", None),
    ("refund my faith in people", None),  # goes to billing
]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Runs `routebook eval` on words alone, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(rows, *options, agents=DESK, extra="", model="none"):
        tables = [f'[matcher]\nmodel = "{model}"']
        for each in agents:
            (tmp_path / f"{each.name}.json").write_bytes(msgspec.json.encode(each.card))
            tables.append(f'[agents.{each.name}]\nurl = "{each.url}"\ncard = "{each.name}.json"')
        (tmp_path / "routebook.toml").write_text("\n".join([*tables, extra]))
        if not isinstance(rows, str):
            rows = "".join(json.dumps({"text": text, "agent": name}) + "\n" for text, name in rows)
        (tmp_path / "cases.jsonl").write_bytes(rows.encode())
        with pytest.raises(SystemExit) as exit:
            main(["eval", "cases.jsonl", "-c", "routebook.toml", *options])
        return exit.value.code, *capsys.readouterr()

    return run


def test_the_figures(run):
    status, output, _ = run(ROWS, "--json")
    report = json.loads(output)
    assert status == 0
    assert report.pop("us_per_task") > 0
    assert [(each["expected"], each["selected"]) for each in report.pop("confusions")] == [
        ("technical", "billing"),
        ("shipping", None),
        (None, "billing"),
    ]
    assert 0 < report.pop("calibration_error") < 1
    assert 2 / 7 <= report.pop("unsure_rate") <= 1
    assert [each["min_confidence"] for each in report.pop("thresholds")][::5] == [0.5, 0.95]
    assert report == {
        "all_agents_found": None,
        "conversations_right": None,
        "matcher": "words/2",
        "rows": 7,
        "out_of_scope_rows": 2,
        "accuracy": 0.6,
        "refusal_rate": 0.2,
        "out_of_scope_recall": 0.5,
        "tie_rate": 0.0,
        "overlaps": [],
    }


def test_the_report_for_people_keeps_text_as_text(run):
    _, output, _ = run([*ROWS, ("\x1b[2J[bold]zzz", "billing")])
    assert "50.0% of 6 rows with an agent" in output
    assert "\\x1b[2J[bold]zzz" in output


def test_one_row_is_counted_in_the_singular(run):
    _, output, _ = run([ROWS[0]])
    assert "of 1 row with an agent" in output


def test_ties_and_overlapping_cards(run):
    agents = [
        *DESK,
        agent("returns", "", skill("refunds")),
        agent("post", "Tracks parcels and orders"),
    ]
    report = json.loads(run(ROWS[:2], "--json", agents=agents)[1])
    assert report["tie_rate"] == 0.5
    assert [sorted(each["agents"]) for each in report["overlaps"]] == [
        ["billing", "returns"],
        ["post", "shipping"],
    ]


def test_a_fallback_is_a_refusal_unless_the_row_names_it(run):
    rows = [("recommend a pasta recipe", None), ("write a poem", "shipping")]
    extra = '[routes.rest]\nfallback = "shipping"\non_no_match = "llm"\nstrategy = "absent"'
    extra += '\ntiebreaker = { model = "unused", base_url = "http://127.0.0.1:1" }'
    report = json.loads(run(rows, "--json", "--route", "rest", extra=extra)[1])
    assert (report["accuracy"], report["out_of_scope_recall"]) == (1, 1)


def test_min_accuracy_sets_the_exit_status(run):
    assert [run(ROWS, "--min-accuracy", least)[0] for least in ("0.6", "0.61")] == [0, 1]


def test_a_file_as_people_save_it(run):
    rows = '\ufeff{"text": "refund", "agent": "billing", "note": 1}\r\n\r\n'
    assert json.loads(run(rows, "--json")[1])["accuracy"] == 1


def test_an_unavailable_model_is_named_and_words_go_on(run):
    status, output, errors = run(ROWS, "--json", model="./no-such-folder")
    assert (status, json.loads(output)["matcher"]) == (0, "words/2")
    assert "routing on words alone" in errors


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("\n", "has no rows"),
        ('{"text": "a", "label": "billing"}', "line 1: Object missing required field `agent`"),
        (
            '\n{"text": "a", "agent": "Biling"}',
            'line 2: no agent is named "Biling"; the nearest is "billing"',
        ),
        ('{"text": " ", "agent": null}', "its text is empty"),
        ("text,agent", "line 1: it is not JSON"),
    ],
)
def test_bad_rows_name_the_line_and_the_cause(run, rows, message):
    status, _, errors = run(rows)
    assert status == 2
    assert message in errors


def test_an_agent_that_is_down_stops_the_run_unless_its_configuration_describes_it(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        table = f'[agents.legal]\nurl = "http://127.0.0.1:{deaf.getsockname()[1]}"\n'
        status, _, errors = run(ROWS, extra=table)
        assert status == 2
        assert "agents.legal has no card" in errors
        rows = [("review this contract", "legal")]
        _, output, _ = run(rows, "--json", extra=table + 'examples = ["review my contract"]')
        assert json.loads(output)["accuracy"] == 1


def test_learning_first_and_a_row_for_each_case(run, tmp_path):
    (tmp_path / "past.csv").write_text("text,agent\nmy package is very late,shipping\n")
    rows = [ROWS[4], ("refund me and track my parcel", ["billing", "shipping"]), ROWS[5]]
    report = json.loads(run(rows, "--json", "--learn", "past.csv", "--rows", "out.jsonl")[1])
    assert (report["accuracy"], report["out_of_scope_recall"]) == (1, 1)
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["selected_agent"] for row in written[::2]] == ["shipping", None]
    assert all({"confidence", "unsure", "also"} <= row.keys() for row in written)
    assert "would replace" in run(rows, "--rows", "cases.jsonl")[2]


def test_a_turn_follows_its_own_conversation(run):
    turns = [("a", "I need a refund", "billing"), ("b", "track my parcel", "shipping")]
    turns += [("a", "the one from May", "billing"), ("b", "the one from May", "technical")]
    rows = "".join(
        json.dumps({"conversation": name, "text": text, "agent": agent, "asks": True}) + "\n"
        for name, text, agent in turns
    )
    report = json.loads(run(rows, "--json")[1])
    assert (report["accuracy"], report["conversations_right"]) == (0.75, 0.5)


def test_calibration_error_weighs_each_bins_gap_by_its_size():
    def row(confidence, right):
        return SimpleNamespace(confidence=confidence, right=right)

    rows = [row(1.0, True), row(0.9, True), row(0.95, False), row(0.5, True)]
    assert calibration_error(rows) == pytest.approx((0.85 + 0.5) / 4)
