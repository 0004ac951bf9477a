"""Keys that were restored by hand, through an editor or a password manager."""

import pytest

from routebook.store.keys import Keys, WrongKeys


def test_keys_that_an_editor_saved_again_are_the_same_keys(tmp_path):
    keys = Keys(tmp_path, "a")
    public_key = keys.new_signing_key()
    for file in (tmp_path / "secret", *tmp_path.glob("signing-*")):
        file.write_text(f"\r\n{file.read_text().strip().upper()} \r\n\r\n", "utf-8-sig")
    restored = Keys(tmp_path, "a")
    assert restored.secret_check == keys.secret_check
    assert restored.signing_key(public_key).public_key().public_bytes_raw().hex() == public_key


@pytest.mark.parametrize("content", [b"", b"ab" * 31, b"xy" * 32, ("ab" * 32).encode("utf-16")])
def test_a_damaged_key_is_named_with_what_it_should_hold(tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    with pytest.raises(WrongKeys, match="secret is damaged: it must be 64 hex digits, in UTF-8"):
        Keys(tmp_path, "a")
