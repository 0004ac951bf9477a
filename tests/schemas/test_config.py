import re
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from routebook.schemas.agents import Access, Agent, OAuth
from routebook.schemas.config import config_toml, load_config, parse_agent, parse_route
from routebook.schemas.config_tables import fields_by_key
from routebook.schemas.config_values import LONGEST_MS, duration_ms, duration_text
from routebook.schemas.errors import InvalidConfig
from routebook.schemas.rules import Matching, Route, Rules, Settings, Storage, Tiebreaker, Weights

AGENT = '[agents.a]\nurl = "http://localhost:9002"\n'
FULL = """
[agents.performance]
url = "http://localhost:9002"
uri = "acme://performance"
card = "card.json"
skills = ["pcap"]
examples = ["느린 연결"]
cost_class = "Low"
latency_class = " HIGH"
trust_domain = "internal"
reasoning_modes = ["react"]
concurrency = 4
timeout = "1h30m"
idempotent = true
headers_env = { X-Tenant = "TENANT", X-API-Key = "API_KEY" }
oauth = { token_url = "https://id.example/token", client_id = "me", client_secret_env = "SECRET" }

[routes.default]
tiebreaker = {}

[routes.urgent]
required_skills = ["inference"]
weights = { latency_fit = 3, cost_fit = 0.5 }
tiebreaker = { model = "m", threshold = 0.07, timeout = "500ms" }
on_no_match = "LLM"
max_wait = "0s"

[matcher]
model = "None"

[storage]
max_bytes = "10GB"
content_retention = "30 days"

[rules]
floor = 0.25
"""


@pytest.fixture
def load(tmp_path):
    def load(text, folder=tmp_path):
        folder.mkdir(exist_ok=True)
        if not (folder / "card.json").exists():
            (folder / "card.json").write_text("{}")
        (folder / "routebook.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(folder / "routebook.toml")

    return load


def test_every_kind_of_value_is_read(load, tmp_path):
    config = load(FULL)
    assert config.agents == (
        Agent(
            name="performance",
            uri="acme://performance",
            url="http://localhost:9002",
            card_file=str(tmp_path / "card.json"),
            skills=("pcap",),
            examples=("느린 연결",),
            cost_class="low",
            latency_class="high",
            trust_domain="internal",
            reasoning_modes=("react",),
            concurrency=4,
            timeout_ms=5_400_000,
            idempotent=True,
            access=Access(
                headers_env=(("X-API-Key", "API_KEY"), ("X-Tenant", "TENANT")),
                oauth=OAuth("https://id.example/token", "me", "SECRET"),
            ),
        ),
    )
    assert config.routes == (
        Route("default", tiebreaker=Tiebreaker()),
        Route(
            "urgent",
            required_skills=("inference",),
            weights=Weights(latency_fit=30_000, cost_fit=5_000),
            tiebreaker=Tiebreaker("m", threshold=700, timeout_ms=500),
            on_no_match="llm",
            max_wait_ms=0,
        ),
    )
    assert config.matcher == Matching("none")
    assert config.storage == Storage(max_bytes=10**10, content_retention_ms=30 * 86_400_000)
    assert config.rules == Rules(floor=2_500)


def test_a_url_is_enough_and_absent_sections_stay_absent(load):
    config = load(AGENT)
    assert config.agents == (Agent(name="a", uri="routebook://a", url="http://localhost:9002"),)
    assert (config.routes, config.matcher, config.storage, config.rules) == ((), None, None, None)
    assert load(AGENT + '[storage]\ncontent_retention = "keep"').storage == Storage()


def test_the_manual_has_every_key_and_the_rules_as_they_are(load):
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    for struct in (Agent, OAuth, Route, Weights, Tiebreaker, Matching, Storage, Rules):
        for key in fields_by_key(struct):
            assert f"`{key}`" in manual
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", manual.partition("## `[rules]`")[2], re.M)
    keys, values = (
        ", ".join(column).replace("`", "").split(", ") for column in zip(*rows, strict=True)
    )
    assert load("[rules]\n" + "\n".join(map("{} = {}".format, keys, values))).rules == Rules()


def test_the_printed_configuration_loads_back(load):
    config = load(FULL)
    in_force = Settings(config.matcher, config.storage, config.rules)
    assert load(config_toml(config.agents, config.routes, in_force)) == config


def test_the_source_follows_meaning_and_cards(load, tmp_path):
    source = load(FULL).source
    as_saved_on_windows = "\ufeff# note\r\n" + FULL.replace("\n", "\r\n").replace("1h30m", "90m")
    assert load(as_saved_on_windows, tmp_path / "copy").source == source
    assert load(FULL.replace("0.25", "0.26")).source != source
    (tmp_path / "card.json").write_text('{"name": "new"}')
    assert load(FULL).source != source


def test_the_source_is_the_one_that_the_first_release_logged(load):
    assert load(FULL).source == "b44a53c82c88ab4b6f6a2439250f54966ae1accef06a4b0ebcc34d04cd841e69"


def test_every_mistake_gets_a_line(load):
    with pytest.raises(InvalidConfig) as refusal:
        load(AGENT + 'idempotent = "yes"\nexamples = [1]\n[routes]\nr = 1')
    assert [line.partition("toml: ")[2] for line in str(refusal.value).splitlines()] == [
        "agents.a.examples[0] is 1; use text in quotes",
        'agents.a.idempotent is "yes"; use true or false',
        "routes.r is 1; write a table for each, such as [routes.my-name]",
    ]


def test_paths_are_relative_to_the_file(load, tmp_path):
    (tmp_path / "models/small").mkdir(parents=True)
    config = load(AGENT + 'token_file = "token"\n[matcher]\nmodel = "models/small"')
    assert config.agents[0].access.token_file == str(tmp_path / "token")
    assert config.matcher.model == str(tmp_path / "models/small")
    assert load('[matcher]\nmodel = "owner/model"').matcher.model == "owner/model"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AGENT + 'cost_class = "cheap"', 'agents.a.cost_class is "cheap"; use low, medium or high'),
        (
            AGENT + 'trust_domian = "x"',
            "trust_domian is not a known key; did you mean trust_domain?",
        ),
        (AGENT + "timeout = 30", "agents.a.timeout is 30; use a duration"),
        (AGENT + 'timeout = "3 months"', "use a duration"),
        (AGENT + "concurrency = true", "concurrency is true; use a whole number from 1"),
        (AGENT + 'skills = "pcap"', 'skills is "pcap"; use a list'),
        (AGENT + "skills = [1]", "agents.a.skills[0] is 1"),
        (AGENT + 'card = "gone.json"', 'gone.json": No such file'),
        (AGENT + 'token_env = "A"\ntoken_file = "b"', "both token_env and token_file"),
        (AGENT + '[agents.b]\nurl = "http://b"\nuri = "routebook://a"', "as is agents.a.uri"),
        (AGENT + AGENT, "not valid TOML"),
        ('[agents.a]\nurl = "localhost:9002"', 'use an address such as "http://'),
        ("[agents.a]", "agents.a.url is missing"),
        ('[[agents]]\nurl = "http://a"', "agents is a list; write a table for each"),
        ("[agent.a]", "agent is not a known key; did you mean agents?"),
        ('[routes."a.>"]', 'routes."a.>" is not a usable name'),
        ('[agents."\\u001b[2J"]\nurl = "http://a"', 'agents."\\u001b[2J" is not a usable name'),
        ("[routes.r]\nweights = { cost_fit = -1 }", "routes.r.weights.cost_fit is -1"),
        ("[routes.r]\nweights = { cost_fit = nan }", "use a number from 0 to 1000"),
        ("[routes.r]\nweights = { cost = 1 }", "did you mean cost_fit?"),
        ("[routes.r]\ntiebreaker = { threshold = 10 }", "use a number from 0 to 1"),
        ('[routes.r]\non_no_match = "llm"', "no LLM to ask"),
        ('[storage]\nmax_bytes = "lots"', "use a size"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("a." * 100_000 + "a = 1", "a key has over 100 parts"),
        (AGENT + "description = \u201cRefunds\u201d", "the left double quotation mark there"),
        (AGENT + "concurrency =\u00a04", "the no-break space there is not ASCII"),
        (AGENT + 'token_file = "C:\\Users\\me"', "backslashes in single quotes"),
        (AGENT.replace("\n", "\r"), "its lines end in CR alone"),
        (f"```toml\n{AGENT}```", "remove the lines with ```"),
        (AGENT + 'concurrency = "4"', ", without quotes"),
        (AGENT.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_is_named_with_its_mend(load, text, message):
    with pytest.raises(InvalidConfig, match=f"routebook.toml: .*{re.escape(message)}"):
        load(text)


@pytest.mark.parametrize(
    "options",
    [
        {"url": "https://me:hunter-2@agent.example"},
        {"url": "me:hunter-2@agent.example"},
        {"url": "https://agent.example/?api_key=hunter-2"},
        {"token": "hunter-2"},
        {"token_env": "hunter-2"},
        {"headers_env": {"X-Tenant": "hunter-2"}},
        {"oauth": "hunter-2"},
    ],
)
def test_a_pasted_secret_is_refused_and_not_repeated(options):
    with pytest.raises(InvalidConfig) as refusal:
        parse_agent("a", {"url": "http://a"} | options)
    assert "hunter-2" not in str(refusal.value)


def test_a_key_is_not_taken_for_the_name_of_a_variable():
    for name in ("billing_agent_2_production_token_v3", "BillingAgent2ProductionToken"):
        assert parse_agent("a", {"url": "http://a", "token_env": name}).access.token_env == name
    with pytest.raises(InvalidConfig, match="and not its value") as refusal:
        parse_agent("a", {"url": "http://a", "token_env": "key_" + "4fT9xQ" * 6})
    assert "4fT9" not in str(refusal.value)


def test_the_printed_file_names_the_tiebreakers_model():
    route = Route("default", tiebreaker=Tiebreaker())
    assert f'model = "{route.tiebreaker.model}"' in config_toml([], [route], Settings())


def test_python_options_follow_the_file():
    options = {"url": "http://a", "timeout": timedelta(seconds=2), "ca_file": Path("ca.pem")}
    agent = parse_agent("결제", options | {"trust_domain": None})
    assert (agent.timeout_ms, agent.access.ca_file) == (2_000, str(Path.cwd() / "ca.pem"))
    with pytest.raises(InvalidConfig, match="weights are all 0"):
        parse_route("r", {"weights": dict.fromkeys(Weights.__struct_fields__, 0)})


@settings(derandomize=True, deadline=None)
@given(st.integers(1, LONGEST_MS))
def test_durations_survive_printing(ms):
    assert duration_ms(duration_text(ms)) == ms
