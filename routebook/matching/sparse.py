"""The little of a sparse matrix that the word index needs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]


class Sparse:
    """Built from (row, column, value) entries, of which those in one cell add up."""

    def __init__(self, rows: Numbers, columns: Numbers, values: Numbers, width: int) -> None:
        cells, cell_of_entry = np.unique(rows * width + columns, return_inverse=True)
        self.rows, self.columns = np.divmod(cells, width)
        self.values: Numbers = np.bincount(cell_of_entry, values, len(cells))
        self.width = width

    def at(self, rows: Numbers, columns: Numbers) -> Numbers:
        """The values of cells that exist."""
        cells = self.rows * self.width + self.columns
        return np.asarray(self.values[cells.searchsorted(rows * self.width + columns)])

    def normalise_columns(self) -> Numbers:
        """Scales each column to length 1, and returns the lengths that they had."""
        lengths: Numbers = np.sqrt(np.bincount(self.columns, self.values**2, self.width))
        self.values = self.values / lengths[self.columns]
        return lengths

    def add_rows(self, rows: Numbers, weights: Numbers) -> Numbers:
        """The weighted sum of some rows."""
        starts = self.rows.searchsorted(rows)
        counts = self.rows.searchsorted(rows, "right") - starts
        cells = ranges(starts, counts)
        products = self.values[cells] * weights.repeat(counts)
        return np.bincount(self.columns[cells], products, self.width)

    def first_columns(self, count: int) -> "Sparse":
        kept = self.columns < count
        return Sparse(self.rows[kept], self.columns[kept], self.values[kept], count)

    def column_products(self) -> NDArray[np.float32]:
        """The dot product of every column with every other."""
        by_column = np.argsort(self.columns, kind="stable")
        bounds = self.columns[by_column].searchsorted(np.arange(self.width + 1))
        products = np.empty((self.width, self.width), np.float32)
        for column in range(self.width):
            cells = by_column[bounds[column] : bounds[column + 1]]
            products[column] = self.add_rows(self.rows[cells], self.values[cells])
        return products


def ranges(starts: Numbers, counts: Numbers) -> Numbers:
    """`range(start, start + count)` for each pair, end to end."""
    offsets: Numbers = (starts + counts - counts.cumsum()).repeat(counts)
    return offsets + np.arange(len(offsets))
