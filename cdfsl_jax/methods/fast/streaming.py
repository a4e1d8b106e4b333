"""The regression on any number of examples, in linear time, as a subset of regressors.

The weights are confined to the span of a sample of the examples. All pass by twice: to fit, and to be left out.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cdfsl_jax.adaptation.objectives import unit
from cdfsl_jax.core.method import Task
from cdfsl_jax.methods.fast.regression import Fitted, Regression, Scorer
from cdfsl_jax.methods.fast.ridge import Head

_LEAST_EIGENVALUE = 1e-3  # Smaller ones are those of duplicates, and mostly rounding.
_SCORES_FOR_SHARPNESS = 200_000


@jax.default_matmul_precision("highest")
def fit_streamed(
    regression: Regression, sample: Task, labels: np.ndarray, batches: Callable[[], Iterator[Any]]
) -> tuple[Fitted, np.ndarray]:
    way, centres = regression.way, regression.centres(sample.support)
    weights, shares = len(labels) * _shares(labels, way), _shares(np.asarray(sample.labels), way)

    @jax.jit
    def joined(images: Any) -> tuple[jax.Array, jax.Array]:
        examples = regression.examples(images, centres, sample.classes)
        return examples.joined(), examples.prior

    basis, prior = joined(sample.support)
    centre, mean_prior = shares @ basis, shares @ prior
    basis = jax.jit(lambda rows: unit(rows - centre), donate_argnums=0)(basis)
    values, vectors = np.linalg.eigh(np.asarray(jax.jit(lambda rows: rows @ rows.T)(basis), np.float64))
    whitening = jnp.asarray(vectors[:, values > _LEAST_EIGENVALUE] / np.sqrt(values[values > _LEAST_EIGENVALUE]))

    @jax.jit
    def project(features: jax.Array, basis: jax.Array, whitening: jax.Array) -> jax.Array:
        """With a last, constant feature for the intercept."""
        return jnp.pad(unit(features - centre) @ basis.T @ whitening, [(0, 0), (0, 1)], constant_values=1)

    def rows() -> Iterator[tuple[jax.Array, jax.Array, np.ndarray, jax.Array]]:
        """Each batch's inputs, targets and weights, and what its prior leaves of the targets."""
        first = 0
        for features, prior in map(joined, batches()):
            own = slice(first, first := first + len(features))
            targets = jax.nn.one_hot(labels[own], way) - 1 / way
            yield project(features, basis, whitening), targets, weights[own, None], targets - (prior - mean_prior)

    size = whitening.shape[1] + 1
    normal, right = regression.ridge * np.eye(size), np.zeros((size, way))
    for inputs, _, own, residuals in rows():
        normal += np.asarray((own * inputs).T @ inputs)
        right += np.asarray((own * inputs).T @ residuals)
    solution = np.linalg.solve(normal[:-1, :-1], right[:-1])
    head = Head(centre, ((whitening @ solution).T @ basis).T, mean_prior)

    inverse, with_intercept = jnp.asarray(np.linalg.inv(normal)), jnp.asarray(np.linalg.solve(normal, right))
    parts = []
    for inputs, targets, own, residuals in rows():
        leverage = own * jnp.sum((inputs @ inverse) * inputs, axis=1, keepdims=True)
        parts.append(np.asarray(targets - (residuals - inputs @ with_intercept) / (1 - leverage)))
    left_out, constants = np.concatenate(parts), regression.constants
    some = np.random.RandomState(0).permutation(len(labels))[: max(_SCORES_FOR_SHARPNESS // way, 2 * way)]
    known = jax.nn.one_hot(labels[some], way)  # With this many examples, the names have no say in it.
    sharpness = jax.jit(constants.sharpness_of)(left_out[some], 0 * known, known, len(labels) / way)
    return Fitted(Scorer(centres, head), sharpness), np.asarray(sharpness * constants.shaped(jnp.asarray(left_out)))


def _shares(labels: np.ndarray, way: int) -> np.ndarray:
    """Every class has the same."""
    return (1 / (way * np.bincount(labels)[labels])).astype(np.float32)
