"""What leaving each example out says about a classifier and its labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cdfsl_jax.data.reading import ImageLike

_SUSPICIOUS = 0.5


class Suspect(NamedTuple):
    place: int
    """Among the examples."""
    path: str | None
    label: Any
    looks_like: Any
    probability: float


@dataclass(frozen=True)
class LeaveOneOut:
    correct: int
    examples: int
    """Those whose class has another example; the only one of a class cannot be left out."""
    suspects: list[Suspect]
    """Examples that the others give to another class with more than even odds, the surest first."""

    @property
    def accuracy(self) -> float:
        """In percent."""
        return 100 * self.correct / self.examples

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, in percent."""
        from scipy import stats  # Takes half a second, which predicting should not wait for.

        low, high = stats.binomtest(self.correct, self.examples).proportion_ci(method="wilson")
        return 100 * low, 100 * high


def diagnose(
    probabilities: np.ndarray | None, labels: np.ndarray, classes: np.ndarray, images: Sequence[ImageLike]
) -> LeaveOneOut | None:
    places = np.flatnonzero(np.bincount(labels)[labels] > 1).tolist()
    if probabilities is None or not places:
        return None
    guesses, sureness, names = probabilities.argmax(axis=1), probabilities.max(axis=1), classes.tolist()
    wrong = sorted((place for place in places if guesses[place] != labels[place]), key=lambda place: -sureness[place])

    def suspect(place: int) -> Suspect:
        path = str(images[place]) if isinstance(images[place], str | os.PathLike) else None
        return Suspect(place, path, names[labels[place]], names[guesses[place]], float(sureness[place]))

    return LeaveOneOut(len(places) - len(wrong), len(places), [suspect(p) for p in wrong if sureness[p] > _SUSPICIOUS])
