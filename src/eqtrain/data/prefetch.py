"""Doing work on threads before its result is needed."""

import collections
import contextlib
import os
import sys
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Handing a thread one small image at a time would cost more than reading it.
_ITEMS_PER_TASK = 16
_SECONDS_BETWEEN_LINES = 5


def map_ahead(fn: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """Like `map`, with `workers` threads that compute ahead. Closing the generator ends them.

    An error in `fn` is raised when its result is due, after all earlier results.
    """
    if workers == 0:
        # Not `map`, which would end silently if `fn` raised `StopIteration`.
        for item in items:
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


def map_with_progress(
    fn: Callable[[T], R], items: Sequence[T], title: str
) -> Generator[R, None, None]:
    """Like `map`, computed on threads, with progress shown on stderr."""
    from tqdm import tqdm

    def run_task(start: int) -> list[R]:
        return [fn(item) for item in items[start : start + _ITEMS_PER_TASK]]

    is_log = not sys.stderr.isatty()  # A log file gets a line now and then, instead of a bar.
    size, done, last_printed = len(items), 0, time.monotonic()
    starts = range(0, size, _ITEMS_PER_TASK)
    with (
        tqdm(desc=title, total=size, unit=" examples", delay=0.5, disable=is_log) as bar,
        contextlib.closing(map_ahead(run_task, starts, default_workers())) as tasks,
    ):
        for results in tasks:
            done += len(results)
            bar.update(len(results))
            if is_log and time.monotonic() - last_printed >= _SECONDS_BETWEEN_LINES:
                print(f"{title}: {done:,} of {size:,}", file=sys.stderr)
                last_printed = time.monotonic()
            yield from results
