import asyncio
import re
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import pytest
from msgspec.structs import replace

import routebook
from tests.support.llm import pick
from tests.support.office import DNS, REFUND
from tests.support.waiting import wait_until

WORDS = {"model": "none"}
ZEBRA = "my zebra escaped from the paddock"


def billing(text):
    """Refunds, invoices and charges."""
    return f"billing got {text}"


def shipping(text):
    """Tracks parcels and deliveries."""
    return f"shipping got {text}"


def test_it_calls_the_function_that_fits():
    router = routebook.Router([billing, shipping], matcher=WORDS)
    assert router.call("track my parcel") == "shipping got track my parcel"
    with pytest.raises(routebook.NotFound, match="No agent fits"):
        router.call(ZEBRA)
    assert [router.learn([(ZEBRA, "billing")]) for _ in range(2)] == [1, 0]
    assert router.call(ZEBRA) == f"billing got {ZEBRA}"


def test_it_measures_itself_with_what_it_has_learned(tmp_path):
    router = routebook.Router([billing, shipping], matcher=WORDS)
    (cases := tmp_path / "cases.csv").write_text(
        f"text,agent,conversation\n{ZEBRA},billing,\ntrack my parcel,shipping,c"
    )
    assert router.evaluate(cases).accuracy == 0.5
    router.learn([(ZEBRA, "billing")])
    assert router.evaluate(cases).accuracy == 1
    with pytest.raises(routebook.NotFound, match="no turn of the conversation"):
        router.replied("c")


def test_a_function_gets_the_extra_arguments_of_a_served_one():
    def refunds(text, conversation, parts):
        """Refunds, invoices and charges."""
        return conversation, parts

    router = routebook.Router([refunds, shipping], matcher=WORDS)
    assert router.call("a refund", conversation="c") == ("c", [{"text": "a refund"}])


def test_a_preview_sees_the_open_turn_and_leaves_it_open():
    router = routebook.Router([billing, shipping], matcher=WORDS)
    router.route("a refund", conversation="c")
    assert router.preview("yes", conversation="c").decision.selected_agent == "billing"
    assert router.preview("track my parcel", conversation="c").decision.method != "conversation"
    router.replied("c", "For which order?", asks=True)
    previewed = router.preview("the parcel one", conversation="c").decision
    routed = router.route("the parcel one", conversation="c")
    assert previewed.selected_agent == routed.selected_agent == "billing"


def test_a_split_case_counts_as_sure_in_the_thresholds(tmp_path):
    agents = {
        "billing": {"examples": ["refund my invoice"]},
        "post": {"examples": ["track a parcel"]},
    }
    router = routebook.Router(agents, matcher=WORDS, routes={"default": {"split": True}})
    text = "refund my invoice and track a parcel"
    assert router.route(text).method == "split"
    (cases := tmp_path / "cases.csv").write_text(f'text,agent\n{text},"billing, post"')
    measured = router.evaluate(cases)
    assert measured.unsure_rate == measured.thresholds[0].unsure == 0


def test_it_calls_nothing_that_needs_a_reviewer():
    routes = {"default": {"on_unsure": "review", "fallback": "billing"}}
    router = routebook.Router([billing, shipping], matcher=WORDS, routes=routes)
    decision = router.route(ZEBRA, conversation="c")
    assert (decision.held, decision.selected_agent) == ("unsure", "billing")
    with pytest.raises(routebook.Refused, match="needs a reviewer, because the router is unsure"):
        router.call(ZEBRA)


async def test_agents_are_urls_descriptions_or_tables_also_inside_an_event_loop():
    with routebook.serve(billing, port=0, background=True) as served:
        agents = {
            "money": served.url,
            "post": "Tracks parcels",
            "zoo": {"examples": [ZEBRA], "trust_domain": "keepers"},
        }
        router = routebook.Router(agents, matcher=WORDS)
    decisions = await asyncio.gather(*map(router.aroute, ("a refund", "my parcel", ZEBRA)))
    assert [decision.selected_agent for decision in decisions] == ["money", "post", "zoo"]
    assert router.route("a refund", trust_domain="keepers").selected_agent is None


@pytest.mark.parametrize(
    ("agents", "message"),
    [
        ([], "there are no agents"),
        ("routebook.toml", "a file to Router.from_config"),
        ([lambda text: text], "nothing says what lambda does"),
        ({"a": 7}, "a is of type int"),
        ({"a": {"description": "x", "cost_class": "cheap"}}, "agents.a.cost_class"),
    ],
)
def test_bad_agents_are_named(agents, message):
    with pytest.raises(routebook.InvalidConfig, match=message):
        routebook.Router(agents)


def test_a_strategy_is_never_passed_over_silently():
    routes = {"default": {"strategy": "limits"}}
    router = routebook.Router([billing], routes=routes, matcher=WORDS)
    with pytest.raises(routebook.Refused, match="has a strategy"):
        router.route("a refund")
    assert router.preview("a refund").would_ask_strategy == "limits"


def test_a_conversation_stays_with_its_agent_until_the_subject_changes():
    router = routebook.Router([billing, shipping], matcher=WORDS)
    assert router.route("refund my invoice", conversation="c").selected_agent == "billing"
    router.replied("c", "Which one?", asks=True)
    assert router.route("the one from May", conversation="c").method == "conversation"
    assert router.route("the one from May", conversation="other").selected_agent is None
    assert router.route("track parcel deliveries", conversation="c").selected_agent == "shipping"


async def test_an_unsure_task_goes_to_the_llm_and_its_choice_is_learned(llm):
    llm.anthropic.text = pick("routebook://shipping", "Animals are freight.")
    routes = {"default": {"tiebreaker": {"base_url": llm.url}}}
    with routebook.Router([billing, shipping], routes=routes, matcher=WORDS) as router:
        decision = await router.aroute(ZEBRA)
        assert (decision.selected_agent, decision.reasoning) == ("shipping", "Animals are freight.")
        learned = lambda: router.preview(ZEBRA).decision.selected_agent  # noqa: E731
        assert await asyncio.to_thread(wait_until, learned) == "shipping"


async def test_its_decisions_are_the_services(office, tmp_path):
    router = await asyncio.to_thread(routebook.Router.from_config, tmp_path / "routebook.toml")
    examples = [(ZEBRA, "network"), ("the llama wants its money back", "billing")]
    router.learn(examples)
    await office.book.learn(examples)
    for agent in ("billing", "network"):  # so that neither gains a success rate
        await office.book.pause(agent)
    tasks = [{"text": text} for text in (REFUND, DNS, "zebra escaped", "nothing that fits")]
    tasks += [
        {"text": "anything", "agent": "network"},
        {"required_skills": ["refunds"], "text": DNS},
    ]
    for number, task in enumerate(tasks):
        await office.book.publish(task, id=f"task-{number}")
    async with aclosing(office.book.decisions()) as decisions:
        served = {each.task_id: each for each in [await anext(decisions) for _ in tasks]}
    for number, task in enumerate(tasks):
        local = router.route(task, id=f"task-{number}")
        assert replace(served[local.task_id], time=local.time, position=0) == local


def test_importing_it_loads_no_server_or_llm_library():
    heavy = "anthropic", "faststream", "starlette", "onnxruntime", "aiohttp", "nats"
    code = (
        f"import routebook, sys; routebook.Router; print([m for m in {heavy} if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_readme_routes_to_a_function_in_ten_lines(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    [code] = [block for block in blocks if "routebook.Router(" in block]
    assert len([line for line in code.splitlines() if line]) <= 10
    exec(code, {})
    assert capsys.readouterr().out == re.search(r"# (.*\n)", code)[1]
