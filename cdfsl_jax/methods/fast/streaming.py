"""The regression on any number of examples, in linear time.

The weights are confined to as many directions as a sample has examples. All examples pass by three times: to turn the
sample's span towards their principal components, to fit, and to be left out.
"""

from collections.abc import Callable, Iterator
from functools import partial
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
    centred = jax.jit(lambda features: unit(features - centre))
    basis = _orthonormal(centred(basis))
    turned = jnp.zeros_like(basis)
    for features, _ in map(joined, batches()):
        turned = _add_power_step(turned, basis, centred(features)).block_until_ready()
    basis = _orthonormal(unit(turned))
    del turned

    @jax.jit
    def project(features: jax.Array, basis: jax.Array) -> jax.Array:
        """With a last, constant feature for the intercept."""
        return jnp.pad(centred(features) @ basis.T, [(0, 0), (0, 1)], constant_values=1)

    def rows() -> Iterator[tuple[jax.Array, jax.Array, np.ndarray, jax.Array]]:
        """Each batch's inputs, targets and weights, and what its prior leaves of the targets."""
        first = 0
        for features, prior in map(joined, batches()):
            own = slice(first, first := first + len(features))
            targets = jax.nn.one_hot(labels[own], way) - 1 / way
            yield project(features, basis), targets, weights[own, None], targets - (prior - mean_prior)

    size = len(basis) + 1
    normal, right = regression.ridge * np.eye(size), np.zeros((size, way))
    for inputs, _, own, residuals in rows():
        normal += np.asarray((own * inputs).T @ inputs)
        right += np.asarray((own * inputs).T @ residuals)
    solution = np.linalg.solve(normal[:-1, :-1], right[:-1])
    head = Head(centre, (jnp.asarray(solution.T) @ basis).T, mean_prior)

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


def _orthonormal(rows: jax.Array) -> jax.Array:
    values, vectors = np.linalg.eigh(np.asarray(jnp.inner(rows, rows), np.float64))
    return jnp.asarray(vectors.T[values > _LEAST_EIGENVALUE] / np.sqrt(values[values > _LEAST_EIGENVALUE, None])) @ rows


@partial(jax.jit, donate_argnums=0)
def _add_power_step(total: jax.Array, basis: jax.Array, features: jax.Array) -> jax.Array:
    return total + (basis @ features.T) @ features


def _shares(labels: np.ndarray, way: int) -> np.ndarray:
    """Every class has the same."""
    return (1 / (way * np.bincount(labels)[labels])).astype(np.float32)
