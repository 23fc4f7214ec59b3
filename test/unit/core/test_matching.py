"""Greedy one-to-one matching."""

import numpy as np

from kod_proposals.core.matching import match_greedily


def test_rows_and_columns_match_once_in_descending_order_of_affinity():
    rows, columns = match_greedily(np.array([[0.8, 0.9, 0], [0.1, 0.85, 0], [0, 0, 0]]))
    assert list(zip(rows, columns, strict=True)) == [(0, 1), (1, 0)]
