"""The control verb `preview`, and the page that asks it."""

import msgspec
import pytest

from routebook.broker.requests import command
from routebook.schemas.control import Preview, Previewed
from routebook.schemas.errors import InvalidInput, NotFound
from tests.services.web.console.reading import words
from tests.support.office import DNS, REFUND
from tests.support.scripted_agent import ScriptedAgent
from tests.support.system import agents_toml


def preview(bus, route="default", **task):
    request = Preview(msgspec.Raw(msgspec.json.encode(task)), route)
    return command(bus, "preview", request, Previewed)


@pytest.mark.parametrize(
    "task", [{"text": DNS}, {"text": "Zebra quilting"}, {"text": DNS, "agent": "billing"}]
)
async def test_it_foretells_the_decision(office, bus, task):
    foretold = (await preview(bus, id="one", **task)).decision
    await office.book.ask(task, id="one")
    made = (await office.book.explain("one")).attempts[0].decision
    assert msgspec.structs.replace(foretold, time=made.time, position=made.position) == made


async def test_it_says_who_would_be_asked_and_asks_nobody(start_system, bus, web, llm):
    refunds = [{"id": "refunds", "examples": [REFUND]}]
    asked = []

    async def on_strategy(message):
        asked.append(message)

    async with (
        ScriptedAgent("basic", skills=refunds) as basic,
        ScriptedAgent("premium", skills=refunds) as premium,
        bus.listening(bus.names.strategy(">"), on_strategy),
    ):
        await start_system(f"""{agents_toml({"basic": basic.url, "premium": premium.url})}
            [routes.careful]
            tiebreaker = {{ base_url = "{llm.url}" }}
            on_no_match = "llm"
            fallback = "basic"
            [routes.custom]
            strategy = "by-region"
            """)
        tie = await preview(bus, "careful", text=REFUND)
        assert (sorted(tie.would_ask_llm), tie.would_ask_strategy) == (["basic", "premium"], None)
        assert tie.decision.method == "structured"
        unfit = await preview(bus, "careful", text="Zebra quilting")
        assert (bool(unfit.would_ask_llm), unfit.decision.method) == (True, "fallback")
        for route, said in (("careful", "The LLM would"), ("custom", "strategy by-region would")):
            text = words((await web.post("/try", data={"text": REFUND, "route": route})).text)
            assert said in text
            assert "failed" not in text
    assert (asked, llm.anthropic.requests, basic.texts, premium.texts) == ([], [], [], [])


async def test_bad_input_is_named(office, bus, web):
    with pytest.raises(NotFound, match='no route "defualt"; use default'):
        await preview(bus, "defualt", text=DNS)
    with pytest.raises(InvalidInput, match="trust_domain"):
        await preview(bus, text=DNS, trust_domian="internal")
    for text, cause in (("", "text"), ("x" * 1_100_000, "over the limit")):
        response = await web.post("/try", data={"text": text})
        assert response.status_code == 400
        assert cause in response.text.partition('role="alert"')[2].partition("</p>")[0]
