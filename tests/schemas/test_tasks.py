import json
from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from routebook.schemas.messages import Task
from routebook.schemas.tasks import InvalidTask, parse_task, task_sha256, text_of


def parse(**fields):
    return parse_task(json.dumps(fields).encode())


def refusal(data):
    with pytest.raises(InvalidTask) as caught:
        parse_task(data if isinstance(data, bytes) else json.dumps(data).encode())
    return caught.value


def test_every_field_is_read():
    fields = {
        "id": "주문 7",
        "text": "hello",
        "parts": [{"data": [1]}, {"raw": "aGk=", "filename": "a.txt", "mediaType": "text/plain"}],
        "required_skills": ["a"],
        "preferred_skills": ["b"],
        "trust_domain": "internal",
        "context": {"preferred_reasoning_modes": ["react"]},
        "conversation": "c",
        "agent": "billing",
        "deadline": "2030-01-31T17:00:00+09:00",
        "user_id": "ada",
        "metadata": False,
    }
    assert set(fields) == set(Task.__struct_fields__)
    assert parse(**fields) == Task(**{**fields, "deadline": datetime(2030, 1, 31, 8, tzinfo=UTC)})


@pytest.mark.parametrize("empty", [None, "", [], {}])
def test_empty_values_are_absent(empty):
    fields = dict.fromkeys(Task.__struct_fields__, empty)
    assert parse(**{**fields, "text": "hi"}) == Task("hi")


def test_a_byte_order_mark_changes_nothing():
    assert parse_task(b'\xef\xbb\xbf{"text": "hi"}\r\n') == Task("hi")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"trust_domian": "x"}, 'no field "trust_domian"; did you mean "trust_domain"?'),
        ({"Agent": "x"}, 'did you mean "agent"?'),
        ({"route": "urgent"}, "the subject picks the route"),
        ({"z" * 9999: 1}, "its fields are id, text"),
        ({"text": " \n"}, "text is missing or blank"),
        ({"text": 0}, "text is a number; use a string"),
        ({"required_skills": "a"}, "required_skills is a string; use a list"),
        ({"required_skills": ["a", None]}, "required_skills[1] is null"),
        ({"preferred_skills": ["a"] * 65}, "preferred_skills has 65 entries"),
        ({"context": {"preferred_reasoning_modes": "x"}}, "context.preferred_reasoning_modes is"),
        ({"deadline": "2030-01-31T17:00:00"}, "has no time zone"),
        ({"deadline": "tomorrow"}, 'deadline is "tomorrow"; use an RFC 3339 time'),
        ({"deadline": "9999-12-31T23:59:59-10:00"}, "RFC 3339"),
        ({"parts": [{"kind": "text", "text": "a"}]}, 'an A2A 1.0 part, has no field "kind"'),
        ({"parts": [{"text": "a", "url": "b"}]}, "parts[0] has text and url"),
        ({"parts": [{"filename": "a"}]}, "parts[0] has no content"),
        ({"parts": [{"raw": "not base64"}]}, "parts[0].raw is not base64"),
        ({"parts": ["a"]}, "parts[0] is a string"),
    ],
)
def test_a_refusal_names_the_field_and_keeps_the_id(fields, words):
    error = refusal({"text": "hi", **fields, "id": "t-1"})
    assert words in str(error)
    assert len(str(error)) < 300
    assert error.task_id == "t-1"


@pytest.mark.parametrize(
    ("data", "words", "task_id"),
    [
        (b"", "not UTF-8 JSON", None),
        (b"[]", "the task is a list", None),
        (b'{"id": 7, "text": "a"}', "id is a number", None),
        (b'{"id": "%b", "text": "a"}' % (b"x" * 201), "id has 201 characters", None),
        (b'{"id": "a", "text": "\xff"}', "not UTF-8 JSON", "a"),
        (b'{"id": "a", "text": "\\ud800"}', "not UTF-8 JSON", "a"),
        (b'{"id": "\\ud800", "text": "a"}', "not UTF-8 JSON", None),
        (b'{"text": "a", "context": %b, "id": "a"}' % (b"9" * 9999), "too many digits", "a"),
        (b'{"id": "a", "context": %b' % (b"[" * 500_000), "nested more than 64", "a"),
        (b'{"text": "a", "trust_domain": "x", "trust_domain": null}', "given twice", None),
        (b'{"text": "a", "agent": "x", "\\u0061gent": ""}', '"agent" is given twice', None),
    ],
    ids=range(11),
)
def test_bytes_that_are_no_task(data, words, task_id):
    error = refusal(data)
    assert words in str(error)
    assert error.task_id == task_id


def test_nesting_is_limited_exactly():
    def nested(depth):
        return b'{"text": "a", "metadata": %b1%b}' % (b"[" * (depth - 1), b"]" * (depth - 1))

    assert parse_task(nested(64)).metadata
    assert '"metadata" is nested' in str(refusal(nested(65)))
    assert parse(text="[" * 100, context=[[]] * 100).context == [[]] * 100


def test_a_field_name_may_recur_inside_a_value():
    assert parse(text='"text"', parts=[{"text": "b"}], context={"text": 1}).text == '"text"'


@pytest.mark.parametrize(
    "number",
    ["9007199254740993", "1" * 60, "0.1", "0." + "123456789" * 5, "1e400", "1e" + "9" * 30],
)
def test_numbers_survive(number):
    data = f'{{"parts":[{{"data":{number}}}],"context":[{number}],"metadata":{number}}}'.encode()
    assert msgspec.json.encode(parse_task(data)) == data


def test_text_includes_text_parts():
    assert text_of(parse(text="a", parts=[{"data": 1}, {"text": "b"}])) == "a\nb"
    assert text_of(parse(parts=[{"data": 1}])) == ""
    assert text_of(parse(text="a", parts=[{"text": "b", "filename": "b.csv"}])) == "a"


def test_the_digest_follows_meaning_and_route():
    digest = task_sha256(parse(text="é", context={"a": 1, "b": 0.5}), "default")
    same = '{"context":{"b":0.50,"a":1},"agent":null,"text":"é","deadline":"2030-01-01T00:00:00Z"}'
    assert task_sha256(parse_task(same.encode()), "default") == digest
    assert task_sha256(parse_task(same.encode()), "urgent") != digest
    assert task_sha256(parse(text="é", context={"a": 2, "b": 0.5}), "default") != digest


KEYS = st.sampled_from([*Task.__struct_fields__, "data", "raw", "preferred_reasoning_modes"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.dictionaries(KEYS, VALUES, max_size=3), st.integers(0, 60), st.binary(max_size=2))
def test_any_bytes_give_a_task_or_a_refusal(fields, at, noise):
    data = json.dumps({"text": "a", **fields}).encode()
    for message in (data, data[:at] + noise + data[at:]):
        try:
            task = parse_task(message)
        except InvalidTask as error:
            assert len(str(error).encode()) < 1000
        else:
            assert parse_task(msgspec.json.encode(task)) == task
