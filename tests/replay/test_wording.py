"""Numbers in the audit's sentences."""

import pytest

from routebook.replay.wording import chance


@pytest.mark.parametrize(
    ("probability", "below", "shown"),
    [(8_560, 10_000, "86%"), (9_990, 10_000, "99%"), (7_990, 8_000, "79%"), (0, 10, "0%")],
)
def test_a_chance_is_rounded_but_not_up_to_its_threshold(probability, below, shown):
    assert chance(probability, below) == shown
