"""The cache of experts, which every core fills at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from export_tools.verify.streaming import StreamedWeights


class SlowMatrix:
    """Lets the other threads run whenever its size is read."""

    @property
    def nbytes(self):
        time.sleep(0.01)
        return 100

    def __getitem__(self, _):
        return self


def test_threads_cache_no_more_experts_than_fit():
    checkpoint = SimpleNamespace(expert=lambda *_: SlowMatrix())
    weights = StreamedWeights(checkpoint, "cpu", spare_bytes=250)
    with ThreadPoolExecutor(8) as threads:
        first = list(threads.map(lambda index: weights.experts("up", [index])[0], range(8)))
    cached = [x is again for x, again in zip(first, weights.experts("up", range(8)), strict=True)]
    assert (sum(cached), weights.spare_bytes) == (2, 50)
