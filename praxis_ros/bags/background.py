"""Reading and unpacking on other threads, a few items before they are needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

JOBS_AHEAD = 3
ITEMS_AHEAD = 64  # bounds the reading ahead while no item has a job

type Job[Result] = Callable[[], Result] | None


def in_background[Item, Result](
    items: Iterable[Item], job_for: Callable[[Item], Job[Result]]
) -> Iterator[tuple[Item, Job[Result]]]:
    """Each item in order, with a function that waits for its job's result.

    This speeds up only jobs that release the GIL.
    """
    ahead: deque[tuple[Item, Job[Result]]] = deque()
    jobs = 0  # in `ahead`
    pool = ThreadPoolExecutor(JOBS_AHEAD, "bag")
    try:
        for item in items:
            job = job_for(item)
            ahead.append((item, job and pool.submit(job).result))
            jobs += job is not None
            while jobs > JOBS_AHEAD or len(ahead) > ITEMS_AHEAD:
                jobs -= ahead[0][1] is not None
                yield ahead.popleft()
        yield from ahead
    finally:
        pool.shutdown(wait=False)  # the garbage collector may run this on one of the pool's threads
