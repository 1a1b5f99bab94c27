"""Doing work on threads before its result is needed."""

import collections
import contextlib
import os
import sys
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_RUN = 16  # Handing a thread one small image at a time would cost more than reading it.
_SECONDS_BETWEEN_LINES = 5


def map_ahead(fn: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """Like `map`, with `workers` threads running ahead. Closing the generator ends them.

    An error in `fn` is raised in its turn, after the results before it.
    """
    if workers == 0:
        for item in items:  # `map` would take a `StopIteration` from `fn` for the end.
            yield fn(item)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="eqtrain-data")
    pending: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(fn, item))
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def default_workers() -> int:
    """One thread for each core that this process may use, up to 8."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min(8, len(affinity(0)) if affinity else os.cpu_count() or 1)


def map_with_progress(fn: Callable[[int], R], size: int, title: str) -> Generator[R, None, None]:
    """`fn` of each index below `size`, on all cores. Progress goes to the standard error."""
    from tqdm import tqdm

    def run(start: int) -> list[R]:
        return [fn(index) for index in range(start, min(start + _RUN, size))]

    # A log file gets a line now and then, instead of a bar.
    is_log, done, last_line = not sys.stderr.isatty(), 0, time.monotonic()
    with (
        tqdm(desc=title, total=size, unit=" examples", delay=0.5, disable=is_log) as bar,
        contextlib.closing(map_ahead(run, range(0, size, _RUN), default_workers())) as runs,
    ):
        for results in runs:
            done += len(results)
            bar.update(len(results))
            if is_log and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                print(f"{title}: {done:,} of {size:,}", file=sys.stderr)
                last_line = time.monotonic()
            yield from results
