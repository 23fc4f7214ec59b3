"""The struct of arrays in which data passes between stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

StructOfArraysT = TypeVar("StructOfArraysT", bound="StructOfArrays")


@dataclass
class StructOfArrays:
    """Base of dataclasses whose fields are arrays of one length, with one row per item.

    Indexing applies a NumPy index, such as a slice, row indices or a boolean mask, to every field.
    """

    def __len__(self) -> int:
        first_column = next(iter(vars(self).values()))
        return len(first_column)

    def __getitem__(self: StructOfArraysT, rows: Any) -> StructOfArraysT:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def __setitem__(self: StructOfArraysT, rows: Any, source: StructOfArraysT) -> None:
        for name, column in vars(self).items():
            column[rows] = getattr(source, name)

    @classmethod
    def concatenate(cls: type[StructOfArraysT], parts: Sequence[StructOfArraysT]) -> StructOfArraysT:
        """Return the rows of all `parts`, in order. There must be at least one part."""
        columns = {}
        for name in vars(parts[0]):
            columns[name] = np.concatenate([getattr(part, name) for part in parts])
        return cls(**columns)
