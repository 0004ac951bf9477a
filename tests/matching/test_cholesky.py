import numpy as np
import pytest

from routebook.matching.cholesky import solve_in_place


@pytest.mark.parametrize("size", [1, 256, 600])
def test_it_solves_the_system(size):
    chance = np.random.default_rng(0)
    vectors, targets = (chance.normal(size=(size, width)).astype("f4") for width in (50, 3))
    matrix = vectors @ vectors.T / 50 + np.eye(size, dtype="f4") / 10
    solution = solve_in_place(np.tril(matrix), targets)
    assert np.allclose(matrix @ solution, targets, atol=2e-3)
