"""Tasks as people write them: e-mails, denials, thanks, and several requests at once."""

import pytest

from routebook.matching.emails import message_of
from routebook.matching.matcher import Matcher
from routebook.schemas.rules import ONE
from tests.matching.registries import DESK, DESK_TASKS, best_of, relevant

REQUEST = "Where is my parcel?"
BILLING = "Invoices, payments and refunds team"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "email",
    [
        "Dear Sir or Madam,\n\nI hope you are well. {}\n\nKind regards,\nSam\n" + BILLING,
        "Hi,\n{}\nThanks, Sam\n" + BILLING,
        "{}\n-- \n" + BILLING,
        "{}\n\nSent from my phone",
        "{}\nThis e-mail about your invoice is confidential.",
        "{}\n\nOn Tue, 3 Nov 2026, Billing <b@example.com>\nwrote:\n\nWe refunded the payment.",
        "{}\n-----Original Message-----\nWe refunded the payment.",
        "{}\n\nFrom: Billing\nSent: Monday\n\n" + "We refunded the payment.\n" * 1000,
        "> We refunded the payment.\n\n{}",
        "From: sam@example.com\nSubject: RE: Refund of invoice 7\n\n{}",
    ],
    ids=range(10),
)
def test_only_the_senders_own_words_are_read(email, newline):
    assert message_of(email.format(REQUEST).replace("\n", newline)) == REQUEST


@pytest.mark.parametrize(
    "text",
    ["Hello!", "Thanks!\nWhere is my parcel?", "It works now.\nThanks!\nWhere is my parcel?"],
)
def test_a_greeting_or_thanks_does_not_hide_the_message(text):
    assert message_of(text) == text


def test_a_subject_and_a_postscript_are_part_of_the_message():
    email = "Subject: Parcel\n\nIt is late.\n\nCheers,\nSam\nPS: I have moved."
    assert message_of(email) == "Parcel\nIt is late.\nPS: I have moved."


def test_a_forwarded_request_is_routed_but_unsure(either_model):
    text = "FYI\n\n---------- Forwarded message ---------\n\nI forgot my password"
    best = best_of(Matcher(DESK, either_model), text)
    assert (best.agent, best.is_sure) == ("technical", False)


def test_a_signature_does_not_route_a_message_that_fits_nobody(either_model):
    text = f"Could you recommend a good pasta recipe with mushrooms?\n\nBest regards,\n{BILLING}"
    assert relevant(Matcher(DESK, either_model), text) == []


@pytest.mark.parametrize(
    "text",
    [
        "No, not the invoice or the refund. The parcel.",
        "not the refund payment but the parcel",
        "This isn\u2019t about my invoice payment, where is my parcel?",
        "I don't want a refund of my payment, I want my parcel",
        "I'm not asking for a refund - where is my parcel?",
        "Thanks for the refund of my payment. Where is my parcel?",
    ],
)
def test_a_denied_or_settled_subject_is_not_the_request(text, either_model):
    assert relevant(Matcher(DESK, either_model), text) == ["shipping"]


@pytest.mark.parametrize("text", ["I don't want this subscription", "That's not my invoice, help"])
def test_a_denial_that_is_the_whole_request_counts(text, either_model):
    assert relevant(Matcher(DESK, either_model), text) == ["billing"]


@pytest.mark.parametrize("joint", [" and ", ". Also, ", "; ", "\n", ", oh and by the way "])
def test_two_requests_are_found_and_make_the_task_unsure(joint, either_model):
    requests = {"I forgot my password": "technical", "please refund my payment": "billing"}
    text = "Hello, " + joint.join(requests)
    (match,) = Matcher(DESK, either_model).match_many([text], [None])
    assert {text[part.start : part.end]: part.fit.agent for part in match.parts} == requests
    assert all(part.probability > 0.8 * ONE for part in match.parts)
    assert {fit.agent for fit in match.fits[:2]} == set(requests.values())
    assert max(match.probabilities) <= ONE // 2


def test_three_requests_are_found_in_order(either_model):
    text = "Track my parcel, reset my password and refund my payment."
    (match,) = Matcher(DESK, either_model).match_many([text], [None])
    assert [part.fit.agent for part in match.parts] == ["shipping", "technical", "billing"]


def test_one_request_has_no_parts(either_model):
    texts = [
        *DESK_TASKS,
        "Send me my invoice and refund the payment",
        "It is late, I cannot log in",
    ]
    matches = Matcher(DESK, either_model).match_many(texts, [None] * len(texts))
    assert [match.parts for match in matches] == [()] * len(texts)


@pytest.mark.parametrize(
    "line", ["Thanks, " + "A" * 5000 + "!", "from: x\n" * 700, "on aaaaaaaa" * 500], ids=range(3)
)
def test_a_line_that_is_nearly_a_sign_off_or_a_header_does_not_stall_the_search(line):
    assert message_of(f"{REQUEST}\n{line}").startswith(f"{REQUEST}\n{line[:7]}")
