"""Prefetching preserves the order of items and errors."""

import time

import pytest

from kod_proposals.core.thread_pool import prefetch_items
from kod_proposals.errors import InputError

REPETITION_COUNT = 200  # To try many interleavings of the threads.


def generate_items_then_fail(item_count):
    for item in range(item_count):
        time.sleep(0)  # Release the GIL.
        yield item
    raise InputError("broken")


@pytest.mark.parametrize("thread_count", [1, 2, 3, 5])
def test_prefetching_yields_every_item_before_the_error_of_the_source(thread_count):
    for repetition in range(REPETITION_COUNT):
        item_count = repetition % 9
        items = []
        with pytest.raises(InputError, match="broken"):
            for item in prefetch_items(generate_items_then_fail(item_count), thread_count):
                items.append(item)
        assert items == list(range(item_count))
