"""The files of --key and --checkpoint, as an auditor saves them."""

from pathlib import Path

import pytest

from routebook.replay.trusted import read_checkpoints, read_trusted
from routebook.schemas.errors import InvalidInput

CHECKPOINT = Path(__file__).parents[1] / "stored/format-2/checkpoint.json"


def test_checkpoints_that_were_saved_on_windows_can_be_joined(tmp_path):
    saved = CHECKPOINT.read_text().replace("\n", "\r\n").encode("utf-8-sig")
    (file := tmp_path / "all.json").write_bytes(saved * 2)
    assert read_checkpoints([file]) == read_checkpoints([CHECKPOINT]) * 2


@pytest.mark.parametrize("given", ["", " ", "."])
def test_an_empty_key_or_a_folder_is_refused_as_no_key(given):
    with pytest.raises(InvalidInput, match="--key is neither 64 hex digits nor a file"):
        read_trusted(given, None)


@pytest.mark.parametrize("content", ["", "12" * 31, "-----BEGIN PUBLIC KEY-----"])
def test_a_file_without_a_key_is_named_with_what_it_should_hold(tmp_path, content):
    (file := tmp_path / "key").write_text(content)
    with pytest.raises(InvalidInput, match="key holds neither 64 hex digits nor a checkpoint"):
        read_trusted(str(file), None)
