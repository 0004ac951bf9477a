"""Where a text with several requests is cut. In each case, ⟦⟧ surround the joints."""

import re

import pytest

from routebook.matching.clauses import joints_of
from routebook.matching.matcher import Matcher
from tests.matching.registries import agent, skill

EXAMPLES = {
    "Lost or stolen bank cards, card blocking and replacement.": (
        "I lost my card; my card was stolen; block my card; send me a new card"
    ),
    "Changes of postal address and contact details.": (
        "change my address; I moved house; update my phone number; I need to change my address"
    ),
    "Money transfers and payouts.": (
        "transfer 100 euros to Bob; pay out 900 euros; send money to my sister; make a payment"
    ),
    "Tracks parcels and late deliveries.": "where is my parcel; my package is late; track my order",
}
BANK = [
    agent(name, about, skill(name, about, "", *EXAMPLES[about].split("; ")))
    for name, about in zip(["cards", "address", "payments", "shipping"], EXAMPLES, strict=True)
]


def pieces_of(text, model):
    (match,) = Matcher(BANK, model).match_many([text], [None])
    return [text[part.start : part.end] for part in match.parts]


def assert_cut_as_marked(case, model):
    assert pieces_of(re.sub("[⟦⟧]", "", case), model) == re.split("⟦[^⟧]*⟧", case)


@pytest.mark.parametrize(
    "case",
    [
        "Where is my parcel? The number is 88213⟦. Also, ⟧change my address.",
        "Where is my parcel? The number is 88213⟦. ⟧Change my address.",
        "Where is my parcel? It was due on Monday⟦ and ⟧I also need to change my address",
        "I lost my card. It ends in 4417⟦. ⟧Please change my address too.",
        "I lost my card⟦. ⟧Change my address to 12 Main St., Apt. 4, Springfield⟦. ⟧"
        "Where is my parcel no. 12345?",
        "I lost my card⟦. ⟧Change my address to 5 Elm Road, Flat 2, Leeds, LS1 4AB⟦. ⟧"
        "Where is my parcel?",
        "Change my address to 5 High St⟦. ⟧Where is my parcel?",
        "Change my address to:\n5 High St\nLeeds\nLS1 4AB⟦\n⟧Where is my parcel?",
        "Change my address:\n- 5 High St\n- Leeds⟦\n⟧Where is my parcel?",
        "Where is my parcel? It was due\non Monday⟦. ⟧Change my address.",
        "Transfer 100 euros to Bob and Alice⟦. ⟧Where is my parcel?",
        "Block my card. Also the spare one⟦. ⟧Change my address.",
        "Block my card, the one ending 4417⟦, ⟧change my address",
        "Block my card⟦.\nP.S. ⟧Change my address",
    ],
)
def test_a_detail_stays_with_the_request_before_it(case, either_model):
    assert_cut_as_marked(case, either_model)


@pytest.mark.parametrize(
    "case",
    [
        "I lost my card⟦. ⟧By Friday, transfer 100 euros to Bob",
        "I lost my card⟦. ⟧My wife and I need to change my address",
        "I lost my card⟦. ⟧I moved house. Please change my address to 5 High St",
        "I lost my card⟦. ⟧My order is 88213. Where is my parcel?",
        "I lost my card⟦. Also, ⟧it is 88213. Where is my parcel?",
        "I lost my card⟦. ⟧Mr. Smith asks where my parcel is",
        "I lost my card⟦. ⟧J. Smith needs a transfer of 100 euros",
        "I lost my card⟦. ⟧No. 88213 is my parcel, where is it?",
    ],
)
def test_a_lead_in_stays_with_the_request_after_it(case, either_model):
    assert_cut_as_marked(case, either_model)


@pytest.mark.parametrize(
    "case",
    [
        "1. Block my card ending 4417⟦\n2. ⟧Change my address to 5 High St⟦\n3. ⟧Track my order",
        "1. Block my card ending 4417⟦ 2. ⟧Change my address to 5 High St⟦ 3. ⟧Track my order",
        "(1) block my card⟦, (2) ⟧change my address⟦ (3) ⟧track my order",
        "1) block my card⟦ and 2) ⟧change my address",
        "a) Block my card⟦\nb) ⟧Change my address",
        "* Block my card⟦\n* ⟧Change my address⟦\n* ⟧Track my order",
        "1. Change my address to Flat 2. It is in Leeds⟦\n2. ⟧Track my order",
        "Change my address to Flat 2⟦. ⟧Track my order",
    ],
)
def test_a_list_marker_is_part_of_the_joint(case, either_model):
    assert_cut_as_marked(case, either_model)


@pytest.mark.parametrize(
    "text",
    [
        "If my card was stolen, then transfer 100 euros to Bob",
        "If my card was stolen\ntransfer 100 euros to Bob",
        "If my card was stolen:\n1. Block my card.\n2. Transfer 100 euros to Bob",
        "If my card was stolen, block my card. Then transfer 100 euros to Bob",
        "If my card was stolen, block my card. Otherwise transfer 100 euros to Bob",
        "Track my parcel, and if it is late, transfer 100 euros to Bob",
        "Was my card stolen? If so, transfer 100 euros to Bob",
        "1. Track my parcel\n2. If it is late, transfer 100 euros to Bob",
        "Transfer 100 euros to Bob, unless my card was stolen",
        "Transfer 100 euros to Bob. Do that only if my card was stolen",
        "Transfer 100 euros to Bob. But not until you block my card",
        "If my card was stolen, block my card and also transfer 100 euros to Bob",
        "What do I do about my parcel and if it is late, transfer 100 euros to Bob",
        "If my card was stolen in St. Louis, transfer 100 euros to Bob",
        "If my card was stolen... transfer 100 euros to Bob",
        "Once you block my card, transfer 100 euros to Bob",
        "Transfer 100 euros to Bob, as soon as my parcel is delivered",
    ],
)
def test_a_condition_is_not_cut_from_what_depends_on_it(text, either_model):
    assert pieces_of(text, either_model) == []


@pytest.mark.parametrize(
    "case",
    [
        "If my card was stolen, block my card⟦. ⟧Where is my parcel?",
        "Where is my parcel⟦? Also, ⟧if my card was stolen, block my card",
        "Track my order⟦, and also ⟧block my card if my card was stolen",
        "What do I do if I lost my card⟦ and ⟧where is my parcel?",
        "Tell me if my parcel is late⟦ and ⟧change my address",
        "Block my card⟦ and ⟧change my address if possible",
        "I lost my card when I was out⟦ and ⟧I need to change my address",
        "Block my card⟦, and when you are done, ⟧change my address",
    ],
)
def test_a_request_that_does_not_depend_on_the_condition_is_cut_off(case, either_model):
    assert_cut_as_marked(case, either_model)


def test_a_dot_after_an_abbreviation_is_no_joint():
    assert joints_of("Send parcel no. 5 to Mrs. Smith in Apt. 4") == []
