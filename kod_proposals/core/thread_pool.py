"""The worker threads. All work uses one pool, so a thread count, which includes the calling thread, is a true bound.

Kernels release the GIL, so plain threads suffice. Unlike numba's pools they never spin, and any thread may use them.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import TypeVar

from kod_proposals.core.jit import Kernel

Item = TypeVar("Item")

CHUNK_SIZE = 48  # In regions. For fewer, waking a thread costs more than it saves.
BACKGROUND_NICENESS = 10


@cache
def _get_worker_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count - 1, "kod")


@cache
def _get_background_pool() -> ThreadPoolExecutor:
    # On Linux, niceness applies to the calling thread only.
    return ThreadPoolExecutor(1, "kod-background", initializer=os.nice, initargs=(BACKGROUND_NICENESS,))


def submit_background_task(task: Callable[[], Item]) -> Future[Item]:
    """Run `task` on a low-priority thread outside the worker pool. Only the nodes use this."""
    return _get_background_pool().submit(task)


def run_in_chunks(kernel: Kernel, count: int, thread_count: int, *arguments: object) -> None:
    """Call `kernel(start, stop, *arguments)` for the chunks of `range(count)`, in this thread and in idle workers."""
    chunk_starts = iter(range(0, max(count, 1), CHUNK_SIZE))

    def process_chunks() -> None:
        for start in chunk_starts:
            kernel(start, min(start + CHUNK_SIZE, count), *arguments)

    worker_count = min(thread_count, count // CHUNK_SIZE) - 1
    futures = [_get_worker_pool(thread_count).submit(process_chunks) for _ in range(worker_count)]
    process_chunks()
    for future in futures:
        if not future.cancel():
            future.result()


def prefetch_items(items: Iterable[Item], thread_count: int, prefetch_count: int = 4) -> Iterator[Item]:
    """Yield `items` in order, while workers produce up to `prefetch_count` of them in advance.

    An exception from `items` is raised after all items that precede it.
    """
    source = iter(items)
    if thread_count == 1:
        yield from source
        return

    ready_items = deque[Item]()
    errors: list[BaseException] = []
    lock = threading.Lock()

    def fetch_next_item() -> None:
        # Tasks acquire the lock in any order, so an error is stored beside the items and not in its future.
        with lock:
            try:
                if not errors:
                    ready_items.extend(islice(source, 1))
            except BaseException as error:
                errors.append(error)

    pool = _get_worker_pool(thread_count)
    futures = deque(pool.submit(fetch_next_item) for _ in range(prefetch_count))
    try:
        while True:
            futures.popleft().result()
            if not ready_items:
                break
            futures.append(pool.submit(fetch_next_item))
            yield ready_items.popleft()
        if errors:
            raise errors[0]
    finally:
        for future in futures:
            if not future.cancel():
                future.exception()  # Wait until it has finished with `source`.
