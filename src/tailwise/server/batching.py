"""A queue from which one thread for each core takes the images of concurrent requests in batches."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tailwise.utils.parallel import get_core_count


class _Job(NamedTuple):
    item: Any
    is_batchable: bool
    future: asyncio.Future[Any]


class BatchQueue[Item, Result]:
    """Maps items to results with `process_batch`. A thread never waits for a batch to fill: it takes what is queued."""

    def __init__(self, process_batch: Callable[[list[Item]], list[Result]], max_batch_size: int) -> None:
        self._process_batch, self._max_batch_size = process_batch, max_batch_size
        self._jobs: deque[_Job] = deque()
        self._condition, self._is_stopping = threading.Condition(), False
        self._threads: list[threading.Thread] = []
        self.pending_count = 0
        """The number of items that are queued or being processed."""

    def start_threads(self) -> None:
        """Start processing. Call it on the event loop that submits the items."""
        loop, self._is_stopping = asyncio.get_running_loop(), False
        self._threads = [
            threading.Thread(target=self._process_jobs, args=[loop], daemon=True) for _ in range(get_core_count())
        ]
        for thread in self._threads:
            thread.start()

    def stop_threads(self) -> None:
        """Process what is queued, and end the threads."""
        with self._condition:
            self._is_stopping = True
            self._condition.notify_all()
        for thread in self._threads:
            thread.join()

    async def submit_items(self, items: Sequence[Item], is_batchable: bool = True) -> list[Result]:
        """Return the result of each item. One that is not batchable is processed alone."""
        jobs = [_Job(item, is_batchable, asyncio.get_running_loop().create_future()) for item in items]
        self.pending_count += len(jobs)
        with self._condition:
            self._jobs += jobs
            self._condition.notify(len(jobs))
        return await asyncio.gather(*(job.future for job in jobs))

    def _process_jobs(self, loop: asyncio.AbstractEventLoop) -> None:
        while jobs := self._take_jobs():
            loop.call_soon_threadsafe(self._finish_jobs, jobs, self._compute_outcomes(jobs))
            del jobs  # An idle thread would keep the uploads in memory.

    def _take_jobs(self) -> list[_Job]:
        """Wait for jobs, and return this thread's share of them. Return none once the queue is stopped and empty."""
        with self._condition:
            self._condition.wait_for(lambda: self._jobs or self._is_stopping)
            batch_size = min(self._max_batch_size, -(-len(self._jobs) // len(self._threads)))
            jobs = [self._jobs.popleft()] if self._jobs else []
            while len(jobs) < batch_size and jobs[0].is_batchable and self._jobs[0].is_batchable:
                jobs.append(self._jobs.popleft())
            return jobs

    def _compute_outcomes(self, jobs: list[_Job]) -> Sequence[Result | Exception]:
        try:
            return self._process_batch([job.item for job in jobs])
        except Exception as error:  # Raised again in the request that caused it, and in no other.
            return [error] if len(jobs) == 1 else [self._compute_outcomes([job])[0] for job in jobs]

    def _finish_jobs(self, jobs: list[_Job], outcomes: Sequence[Result | Exception]) -> None:
        self.pending_count -= len(jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            if job.future.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)
