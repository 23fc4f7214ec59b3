"""Greedy one-to-one matching."""

import numpy as np

from kod_proposals.core.array_types import FloatMatrix, Indices


def match_greedily(affinity: FloatMatrix, threshold: float = 0) -> tuple[Indices, Indices]:
    """Match rows to columns one to one, in descending order of `affinity` (N, M).

    Only entries above `threshold` can match. Return the matched row indices and column indices.
    """
    rows, columns = np.nonzero(affinity > threshold)
    order = np.argsort(-affinity[rows, columns], kind="stable")
    column_by_row: dict[int, int] = {}
    matched_columns = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in column_by_row and column not in matched_columns:
            column_by_row[row] = column
            matched_columns.add(column)
    return np.array(list(column_by_row), int), np.array(list(column_by_row.values()), int)
