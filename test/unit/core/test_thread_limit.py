"""The `threads` parameter bounds the prefetcher and the kernels together."""

import threading

import numpy as np
import pytest

from kod_proposals.core.thread_pool import prefetch_items, run_in_chunks


@pytest.mark.parametrize("thread_count", [1, 2, 4])
def test_prefetching_and_kernels_share_the_thread_limit(thread_count):
    thread_ids = set()
    visit_counts = np.zeros(500, int)

    def generate_numbers():
        for number in range(20):
            thread_ids.add(threading.get_ident())
            yield number

    def count_visits(start, stop):
        thread_ids.add(threading.get_ident())
        visit_counts[start:stop] += 1

    for number in prefetch_items(generate_numbers(), thread_count):
        run_in_chunks(count_visits, len(visit_counts), thread_count)
        assert (visit_counts == number + 1).all()
    assert number == 19
    assert len(thread_ids) <= thread_count
