"""Loads episodes on host threads while the devices work on earlier ones."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")

# The cores of this job, which on a cluster are fewer than the node's.
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(_CORES, 16)


def prefetch(load: Callable[[Item], Loaded], items: Iterable[Item], ahead: int) -> Generator[Loaded, None, None]:
    """`map(load, items)`, at most `ahead` items early. An item's error is raised only when its turn comes."""
    pool = ThreadPoolExecutor(THREADS)
    try:
        submitted = (pool.submit(load, item) for item in items)
        waiting = deque(itertools.islice(submitted, ahead))
        while waiting:
            waiting.extend(itertools.islice(submitted, 1))
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def one_ahead(items: Iterable[Item]) -> Generator[Item, None, None]:
    """Yields each item once the next has been made. An error still comes after all the items before it."""
    held: list[Item] = []
    try:
        for item in items:
            yield from held
            held = [item]
    except Exception:
        yield from held
        raise
    yield from held


def prefetch_batches(
    load: Callable[[Item], Loaded], items: Iterable[Item], size: int
) -> Generator[list[Loaded], None, None]:
    """`prefetch` in lists of `size`; the last may be shorter."""
    with closing(prefetch(load, items, max(size, THREADS))) as loaded:
        while batch := list(itertools.islice(loaded, size)):
            yield batch
