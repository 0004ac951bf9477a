"""A task with a file goes to an agent whose card takes that type of file."""

import pytest
from msgspec.structs import replace

from routebook.agents.card_shapes import parse_card
from routebook.routing.requests import request_of
from routebook.schemas.messages import Task
from tests.routing.worlds import NEVER_EXPLORES, agent, choose, world


def taking(name, *modes, **settings):
    document = {"name": "reader", "skills": ["read"], "defaultInputModes": list(modes)}
    return agent(name, card=parse_card(document), **settings)


def media_types(state, *written):
    task = Task(text="read this", parts=[{"raw": "AA==", "mediaType": one} for one in written])
    return request_of(task, "default", state.registry).media_types


@pytest.mark.parametrize(
    "modes", [["application/pdf"], ["text", "Application/PDF"], ["application/*"], ["file"], []]
)
def test_a_cheaper_agent_that_takes_only_text_is_rejected(modes):
    state = world(taking("plain", "text/plain", cost_class="low"), taking("files", *modes))
    assert choose(state, {"read": 9000}).agent == "plain"
    choice = choose(state, {"read": 9000}, media_types=media_types(state, "application/PDF; v=2"))
    assert (choice.agent, choice.rejected) == ("files", (("plain", "input_mode"),))


def test_the_task_waits_for_the_agent_that_takes_its_file():
    state = world(taking("plain", "text"), taking("files", "image"))
    state.down["files"] = 1
    assert (
        choose(state, {"read": 9000}, media_types=media_types(state, "image/png")).agent == "files"
    )


def test_where_no_card_takes_the_file_the_best_agent_still_gets_it():
    state = world(taking("a", "text", cost_class="low"), taking("b", "text"))
    choice = choose(state, {"read": 9000}, media_types=media_types(state, "image/png"))
    assert (choice.agent, choice.rejected) == ("a", ())


def test_a_media_type_that_no_card_lists_is_the_users_text():
    state = world(taking("a", "image/*", "text/plain"))
    assert media_types(state, "jane/doe", "image/jane-doe", "text/plain") == (
        "?",
        "image/*",
        "text/plain",
    )


def test_the_released_rules_ignore_input_modes():
    agents = taking("plain", "text", cost_class="low"), taking("files", "image")
    state = world(*agents, rules=replace(NEVER_EXPLORES, version=1))
    assert choose(state, {"read": 9000}, media_types=("image/*",)).agent == "plain"
