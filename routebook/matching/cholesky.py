"""Solves a positive definite system without stopping the other threads.

SciPy's solvers hold the interpreter's lock for the whole call: seconds, in which a coordinator
routes nothing. NumPy's release it, but work on float64 copies. So this goes block by block, and
nearly all of its time is in matrix products, which release the lock.
"""

import numpy as np

from routebook.matching.encoders import Floats

_BLOCK = 256


def solve_in_place(matrix: Floats, targets: Floats) -> Floats:
    """Return x with `matrix @ x == targets`. The lower triangle is read, and overwritten."""
    solution, steps = targets.astype(matrix.dtype), []
    for start in range(0, len(matrix), _BLOCK):
        block = slice(start, start + _BLOCK)
        left = matrix[block, :start]
        panel = matrix[start:, block] - matrix[start:, :start] @ left.T
        inverse = np.linalg.inv(np.linalg.cholesky(panel[:_BLOCK]))
        matrix[start:, block] = panel @ inverse.T
        solution[block] = inverse @ (solution[block] - left @ solution[:start])
        steps.append((block, inverse))
    for block, inverse in reversed(steps):
        below = matrix[block.stop :, block]
        solution[block] = inverse.T @ (solution[block] - below.T @ solution[block.stop :])
    return solution
