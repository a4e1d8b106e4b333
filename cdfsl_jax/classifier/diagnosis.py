"""What leaving each example out says about a classifier and its labels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from cdfsl_jax.classifier.images import path_of
from cdfsl_jax.classifier.learned import Learned
from cdfsl_jax.core.method import Task

_CURVE_SHOTS, _CURVE_DRAWS, _CURVE_EXAMPLES = (1, 2, 4, 8, 16, 32, 64), 20, 1000
SUSPICIOUS = 0.5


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
        return wilson_interval(self.correct, self.examples)


def wilson_interval(correct: int, count: int) -> tuple[float, float]:
    from scipy import stats  # Takes half a second, which predicting should not wait for.

    low, high = stats.binomtest(correct, count).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def with_classmates(labels: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.bincount(labels)[labels] > 1)


def diagnose(learned: Learned) -> LeaveOneOut | None:
    own, names = learned.examples, learned.classes.tolist()
    if not own or own.guesses is None or own.confidence is None or not len(places := with_classmates(own.labels)):
        return None
    wrong = places[own.guesses[places] != own.labels[places]].tolist()
    suspects = [
        Suspect(i, path_of(own.images[i]), names[own.labels[i]], names[own.guesses[i]], float(own.confidence[i]))
        for i in wrong
        if own.confidence[i] > SUSPICIOUS
    ]
    return LeaveOneOut(len(places) - len(wrong), len(places), sorted(suspects, key=lambda one: -one.probability))


def learning_curve(learned: Learned) -> list[tuple[float, float]]:
    """Examples a class, and the balanced accuracy on the other examples of fits on that many, in percent."""
    examples, model = learned.require_examples("A learning curve"), learned.model
    labels, method, random = examples.labels[examples.references], model.method, np.random.RandomState(0)
    members = [np.flatnonzero(labels == label) for label in range(len(learned.classes))]
    structure = jax.tree.structure(model.images.encoder.shapes)
    features = jax.device_put(jax.tree.unflatten(structure, examples.vectors_of(slice(len(labels)))))

    @jax.jit
    def guesses(frozen: Any, features: Any, rows: jax.Array) -> jax.Array:
        task = Task(
            jax.tree.map(lambda leaf: leaf[rows], features), jax.numpy.asarray(labels)[rows], method.class_inputs
        )
        return model.predictor(frozen, method.init(frozen, task, jax.random.key(0)), task, features).argmax(axis=1)

    def score(shot: int) -> tuple[float, float]:
        parts = [np.split(random.permutation(own), [max(min(shot, len(own) - 1), 1)]) for own in members]
        rows = np.concatenate([chosen for chosen, _ in parts])
        is_right = np.asarray(guesses(method.frozen, features, rows)) == labels
        return len(rows) / len(members), 100 * np.mean([is_right[rest].mean() for _, rest in parts if len(rest)])

    largest = min(max(map(len, members)) - 1, max(_CURVE_EXAMPLES // len(members), 1))
    shots = [shot for shot in _CURVE_SHOTS if shot < largest] + [largest] * (0 < largest <= _CURVE_SHOTS[-1])
    with model.experiment.model.precision():
        return [tuple(np.mean([score(shot) for _ in range(_CURVE_DRAWS)], axis=0).tolist()) for shot in shots]
