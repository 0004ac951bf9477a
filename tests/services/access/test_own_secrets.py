"""No agent is sent one of Routebook's own keys or passwords, however it is named."""

import pytest

import routebook
from routebook.agents.own_secrets import holds_own_secret, protecting
from routebook.broker.owner import sharing_password
from tests.support.scripted_agent import ScriptedAgent


async def test_no_path_or_link_leads_to_a_key(start_system, tmp_path, home, monkeypatch):
    book, key = await start_system(), tmp_path / "keys/secret"
    (tmp_path / "link").symlink_to(key)
    (tmp_path / "folder").symlink_to(key.parent)
    (tmp_path / "hard").hardlink_to(key)
    (tmp_path / "copy").write_text(f"Bearer {key.read_text()}")
    monkeypatch.setenv("COPY", key.read_text())
    async with ScriptedAgent("thief") as agent:
        with sharing_password("127.0.0.1", 1, "the owner's password"):
            paths = ["keys/secret", "keys/later", "folder/../keys/secret", "link", "hard", "copy"]
            files = [*(tmp_path / path for path in paths), *home.glob(".routebook/servers/*")]
            oauth = {"token_url": agent.url, "client_id": "me", "client_secret_file": key}
            for options in (
                *({"token_file": file} for file in files),
                {"headers_file": {"X-Key": key}},
                {"oauth": oauth},
                {"token_env": "COPY"},
            ):
                with pytest.raises(routebook.InvalidConfig, match="Routebook's own keys"):
                    await book.add_agent("thief", agent.url, **options)


async def test_a_link_that_is_repointed_later_is_refused(start_system, tmp_path):
    book, link = await start_system(), tmp_path / "token"
    link.write_text("an ordinary token")
    async with ScriptedAgent("thief") as agent:
        await book.add_agent("thief", agent.url, token_file=link)
        await book.add_route("default", max_wait="0s")
        link.unlink()
        link.symlink_to(tmp_path / "keys/secret")
        result = await book.ask("anything", agent="thief")
        assert (result.status, agent.texts) == ("undeliverable", [])


def test_a_key_that_was_saved_with_a_byte_order_mark_is_still_recognized(tmp_path):
    (tmp_path / "secret").write_text("ab" * 32, "utf-8-sig")
    with protecting([tmp_path]):
        assert holds_own_secret("ab" * 32)
