"""What benchmarks/speed.py asks of each side, and what it gets back."""

import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

NAMES = ("annual crop land", "forest", "highway or road", "river", "sea or lake")
SIDE = 224


class Workload(NamedTuple):
    method: str
    shot: int
    views: int = 1

    def images(self, queries: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The support images, their labels and the queries. Each image has a colour, so that their losses differ."""
        labels, random = np.arange(len(NAMES)).repeat(self.shot * self.views), np.random.default_rng(0)
        count = len(labels) + queries
        images = random.integers(0, 128, (count, SIDE, SIDE, 3), np.uint8)
        images += random.integers(0, 128, (count, 1, 1, 3), np.uint8)
        return images[: len(labels)], labels, images[len(labels) :]


class Job(NamedTuple):
    workload: Workload
    folder: Path
    """Holds the models and the compilation caches."""
    gpu: bool
    dtype: str
    steps: int
    whole: bool
    """Whether to time a whole episode too, after the one that compiles."""

    def cache(self, side: str) -> str:
        return str(self.folder / "-".join(map(str, (side, *self.workload))))

    @property
    def queries(self) -> int:
        return 75 if self.whole or self.workload.method == "awcol" else 5


class Measurement(NamedTuple):
    step_seconds: np.ndarray
    """Of each timed step, divided by the number of episodes that it advanced."""
    episode_seconds: float | None
    compile_seconds: float | None
    peak_bytes: int
    first_loss: float


def peak_of_process() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def seconds_of(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def product_rate(make_product: Callable[[int], Callable[[], object]], gpu: bool) -> float:
    """The best FLOP/s of ten products of large square matrices."""
    size = 16384 if gpu else 3072
    product = make_product(size)
    return 2 * size**3 / min(seconds_of(product) for _ in range(10))
