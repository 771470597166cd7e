"""How fast so many threads can read memory."""

import timeit
from functools import cache

import torch

SIZE = 2**30  # far beyond any cache


@cache
def memory_bandwidth(threads: int) -> float:
    """In bytes a second: the best of a few sums."""
    torch.set_num_threads(threads)
    words = torch.ones(SIZE // 8, dtype=torch.int64)
    return SIZE / min(timeit.repeat(words.sum, number=1, repeat=8))
