"""Progress bars."""

import sys
from collections.abc import Sequence

from tqdm import tqdm


def progress_bar(description: str, total: int, initial: int, visible: bool) -> tqdm:
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left",
        smoothing=0.05,
        mininterval=0.2 if sys.stderr.isatty() else 30,  # A batch job's log needs few updates.
        disable=not visible,
    )


class Progress:
    """Advances with each training step, so the time left shows long before a slow episode ends."""

    def __init__(self, earlier_accuracies: Sequence[float], pending: int, steps: int, visible: bool) -> None:
        self._ticks_each = max(steps, 1)
        self._done, self._accuracy_sum = len(earlier_accuracies), sum(earlier_accuracies)
        self._total = self._done + pending
        ticks = self._ticks_each
        self._bar = progress_bar(self._description(), self._total * ticks, self._done * ticks, visible)

    def step(self, episodes: int) -> None:
        self._bar.update(episodes)

    def finish(self, accuracies: Sequence[float]) -> None:
        self._done += len(accuracies)
        self._accuracy_sum += sum(accuracies)
        self._bar.set_description_str(self._description(), refresh=False)
        self._bar.update(self._done * self._ticks_each - self._bar.n)

    def close(self) -> None:
        self._bar.close()

    def _description(self) -> str:
        accuracy = f", accuracy {self._accuracy_sum / self._done:.2f}%" if self._done else ""
        return f"{self._done}/{self._total} episodes{accuracy}"
