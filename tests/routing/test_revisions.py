import pytest
from msgspec.json import encode
from msgspec.structs import replace

from routebook.routing.fold import fold
from routebook.routing.machine import Machine
from routebook.routing.revisions import resolve
from routebook.routing.state import State
from routebook.schemas.config import load_config, parse_agent_change
from routebook.schemas.control import Apply
from routebook.schemas.errors import InvalidConfig, NotFound
from routebook.schemas.events import AgentRegistered, Batch, Revised
from routebook.schemas.rules import Route, Settings
from routebook.schemas.upgrades import decode_batch


class Deployment:
    def __init__(self, folder):
        self.folder, self.now = folder, 0
        self.machine = Machine(State(), 0)

    @property
    def agents(self):
        return self.machine.state.registry.agents

    def apply(self, request):
        self.now += 10
        if resolved := resolve(self.machine.state, request):
            self.machine.step(resolved, self.now)
        return "".join(sorted(self.agents))

    def file(self, agents, more="", name="routebook.toml"):
        tables = (f'[agents.{agent}]\nurl = "http://localhost:1"\n' for agent in agents)
        (self.folder / name).write_text("".join(tables) + more)
        return replace(load_config(self.folder / name), file_modified_at=self.now + 1)

    def up(self, file):
        return self.apply(replace(file, only_if_new=True))

    def add_agent(self, name, **options):
        agent, fields = parse_agent_change(name, options)
        return self.apply(Apply(agents=(agent,), only_fields=fields))


@pytest.fixture
def site(tmp_path):
    return Deployment(tmp_path)


def test_up_removes_what_its_file_added_and_nothing_else(site):
    site.up(site.file("ab", "[routes.urgent]\n[routes.default]\nmax_attempts = 7"))
    site.apply(site.file("c", name="other.toml"))
    site.add_agent("d", url="http://localhost:1")
    site.add_agent("b", concurrency=2)
    assert site.apply(site.file("ade")) == "abcde"  # `apply` removes nothing
    assert site.up(site.file("a")) == "acd"
    assert site.machine.state.registry.routes == {"default": Route("default")}


def test_a_file_that_is_edited_back_is_applied_and_an_old_copy_is_not(site):
    old_copy = site.file("a")
    site.up(old_copy)
    assert site.up(site.file("ab")) == "ab"
    assert site.up(old_copy) == "ab"
    assert site.up(site.file("a")) == "a"
    site.apply(Apply(remove_agents=("a",)))
    assert site.up(site.file("a")) == ""  # unchanged, so the later revision stays


def test_up_removes_what_the_first_release_added_from_its_file(site):
    revised = Revised(1, 1, Settings(), message="routebook up -c routebook.toml", source="old")
    added = [AgentRegistered(1, agent) for agent in site.file("ab").agents]
    for event in decode_batch(encode(Batch(1, "", "old", [*added, revised], format=1))).events:
        fold(site.machine.state, event)
    assert site.up(site.file("a")) == "a"


def test_add_agent_changes_only_the_keys_that_it_is_given(site):
    site.add_agent("a", url="http://localhost:1", trust_domain="internal", token_env="A")
    before = site.agents["a"]
    site.add_agent("a", concurrency=2)
    assert site.agents["a"] == replace(before, concurrency=2)
    with pytest.raises(InvalidConfig, match="both token_env and token_file"):
        site.add_agent("a", token_file="/run/a")
    site.add_agent("a", token_file="/run/a", token_env=None)
    assert site.agents["a"].access == replace(before.access, token_file="/run/a", token_env=None)
    with pytest.raises(InvalidConfig, match="give its url"):
        site.add_agent("b", concurrency=2)


def test_a_removal_names_its_mistake(site):
    site.apply(site.file(["billing"], '[routes.r]\nfallback = "billing"'))
    with pytest.raises(NotFound, match="did you mean billing"):
        site.apply(Apply(remove_agents=("biling",)))
    with pytest.raises(InvalidConfig, match=r"routes\.r\.fallback"):
        site.apply(Apply(remove_agents=("billing",)))


def test_a_restart_from_another_folder_keeps_later_revisions(site):
    site.up(site.file("a", 'token_file = "token"'))
    site.add_agent("a", approval=True)
    (site.folder / "below").mkdir()
    site.up(load_config(site.folder / "below" / ".." / "routebook.toml"))
    assert site.agents["a"].approval


def test_a_file_that_was_edited_to_match_the_registry_is_not_applied_again(site):
    site.up(site.file("a"))
    site.up(site.file("ab"))
    site.apply(Apply(remove_agents=("b",)))
    site.up(matching := site.file("a"))
    site.add_agent("a", approval=True)
    site.up(matching)
    assert site.agents["a"].approval


def test_add_agent_refuses_a_key_that_the_agents_card_file_rules_out(site):
    (site.folder / "card.json").write_text("{}")
    site.up(site.file("a", 'card = "card.json"'))
    with pytest.raises(InvalidConfig, match="drop card_url and card_key"):
        site.add_agent("a", card_key="key.pem")
