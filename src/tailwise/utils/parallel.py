"""Thread pools. Threads suffice because Pillow and ONNX Runtime release the interpreter lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched


def get_core_count() -> int:
    """Return the number of cores that this process may use. OMP_NUM_THREADS overrides it, as it does for torch."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdigit() and int(limit):
        return int(limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], chunk_size: int = 1) -> Iterator[R]:
    """Yield `function(item)` in order, computed on all cores with at most two pending chunks per core."""
    worker_count = get_core_count()
    pending: deque[Future[list[R]]] = deque()
    pool = ThreadPoolExecutor(worker_count)
    try:
        for chunk in batched(items, chunk_size):
            pending.append(pool.submit(list, map(function, chunk)))
            if len(pending) > 2 * worker_count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
