"""`access.toml`, and what `routebook access` makes of it."""

import pytest

import routebook
from routebook.broker.connection import NatsSettings, open_bus
from routebook.broker.streams import declare
from routebook.schemas.access import load_access
from routebook.services.local_server import local_server
from tests.cli.running import run

USER = '[users.a]\nrole = "producer"\nsecret_env = "A"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (USER.replace("producer", "admin"), 'users.a.role is "admin"; use producer, reader,'),
        (USER + 'route = ["r"]', "users.a.route is not a known key; did you mean routes?"),
        (USER + 'routes = ["a.>"]', 'users.a.routes[0] is "a.>"'),
        (USER + "routes = []", "users.a has no routes"),
        (USER.replace("producer", "reader") + 'routes = ["r"]', "only a producer has"),
        (USER.replace('"A"', '"hunter-2"'), "users.a.secret_env cannot be used"),
        (USER.replace(".a]", ".service]"), "users.service has a name that Routebook uses"),
        (USER.replace(".a]", '."a.b"]'), 'users."a.b" is not a usable name'),
        (USER + USER.replace(".a]", ".b]"), "users.b.secret_env is the same as users.a.secret_env"),
        ('[users.a]\nrole = "reader"', "users.a.secret_env is missing"),
        ('namespace = "Big"\n' + USER, "the namespace is 'Big'"),
        ("", "users is missing"),
    ],
)
async def test_a_mistake_names_its_key(tmp_path, text, message):
    (tmp_path / "access.toml").write_text(text)
    done = await run("access", tmp_path / "access.toml")
    assert (done.status, done.out, message in done.err) == (2, "", True), done.err
    assert "hunter-2" not in done.err


def test_each_user_needs_a_secret_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "access.toml").write_text(USER + USER.replace(".a]", ".b]").replace('"A"', '"B"'))
    access = load_access(tmp_path / "access.toml")
    monkeypatch.setenv("A", "same")
    monkeypatch.delenv("B", raising=False)
    with pytest.raises(routebook.InvalidConfig, match=r"users\.b\.secret_env is B, which is not"):
        access.secrets()
    monkeypatch.setenv("B", "same")
    with pytest.raises(routebook.InvalidConfig, match="holds the secret of a too"):
        access.secrets()


async def test_two_teams_share_a_server_and_nothing_else(tmp_path, monkeypatch):
    teams = ("red", "blue")
    for team in teams:
        (tmp_path / team).write_text(
            f'namespace = "{team}"\nservice_secret_env = "{team}_SERVICE"\n'
            f'[users.{team}-ops]\nrole = "operator"\nsecret_env = "{team}_OPS"\n'
        )
        for user in ("SERVICE", "OPS"):
            monkeypatch.setenv(f"{team}_{user}", f'"1 {team} {user}"')
    assert (await run("access", tmp_path / "red", tmp_path / "red")).status == 2
    printed = (await run("access", *(tmp_path / team for team in teams))).out
    assert "1 red" not in printed
    with local_server(tmp_path / "data", sync=False, extra_config=printed) as server:
        for team, other in (teams, teams[::-1]):
            service = NatsSettings(
                server.url, team, user=f"service-{team}", password=f"1 {team} SERVICE"
            )
            sign_in = {"user": f"{team}-ops", "password": f"1 {team} OPS"}
            async with open_bus(service) as bus:
                await declare(bus, 1)
                async with routebook.connect(server.url, namespace=team, **sign_in) as book:
                    await book.publish("ours")
                    assert not (await book.replay()).problems  # with no `up` to make a consumer
                stored = await bus.get(bus.names.task_stream, 1)
                assert stored.subject == f"{team}.tasks.default.by.{team}-ops"
            async with routebook.connect(server.url, namespace=other, **sign_in) as book:
                with pytest.raises(routebook.Refused):
                    await book.publish("theirs")
