"""Accumulates wall-clock time by name."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")


class Stopwatch:
    """Holds the total seconds for each name in `durations_s`."""

    def __init__(self) -> None:
        self.durations_s: dict[str, float] = defaultdict(float)

    @contextmanager
    def time_block(self, name: str) -> Iterator[None]:
        """Add the duration of the `with` block to the total of `name`."""
        start_time_s = time.perf_counter()
        yield
        self.durations_s[name] += time.perf_counter() - start_time_s

    def time_iteration(self, name: str, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`, and add the time that producing them takes to the total of `name`."""
        start_time_s = time.perf_counter()
        for item in items:
            self.durations_s[name] += time.perf_counter() - start_time_s
            yield item
            start_time_s = time.perf_counter()
