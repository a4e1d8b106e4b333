"""Transductive propagation networks (Liu et al., ICLR 2019).

A small network gives each image's feature map f a length scale s. Support images and queries then form one graph:

    W = exp(-mean((f_i / s_i - f_j / s_j)^2) / 2), kept where either image is among the other's nearest
    S = D^(-1/2) W D^(-1/2), with D the rows' sums            logits = (I - alpha * S)^(-1) @ one_hot

Pre-training takes the cross-entropy of the support images too.
"""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from cdfsl_jax.adaptation.objectives import invert
from cdfsl_jax.core.errors import require
from cdfsl_jax.methods.meta.learner import MetaLearner, score_maps


class PropagationHead(nn.Module):
    way: int
    neighbours: int
    alpha: float

    @nn.compact
    def __call__(self, support: jax.Array, labels: jax.Array, queries: jax.Array, batch_statistics: bool) -> jax.Array:
        maps = jnp.concatenate([support, queries])
        scales = nn.softplus(score_maps(nn.Conv(64, (3, 3), use_bias=False)(maps), 1, batch_statistics)) + 1e-6
        seeds = jnp.pad(jax.nn.one_hot(labels, self.way), [(0, len(queries)), (0, 0)])
        return propagate(maps.reshape(len(maps), -1) / scales[:, None], seeds, self.neighbours, self.alpha)


def propagate(points: jax.Array, seeds: jax.Array, neighbours: int, alpha: float) -> jax.Array:
    products = points @ points.T / points.shape[1]
    closeness = products - (jnp.diag(products) + jnp.diag(products)[:, None]) / 2
    closeness = jnp.fill_diagonal(closeness, -jnp.inf, inplace=False)
    is_near = closeness >= jax.lax.top_k(closeness, min(neighbours, len(points) - 1))[0][:, -1:]
    # In logarithms, because all of a far image's weights can underflow.
    log_weights = jnp.where(is_near | is_near.T, closeness, -jnp.inf)
    log_degrees = jax.nn.logsumexp(log_weights, axis=1)
    transitions = jnp.exp(log_weights - (log_degrees + log_degrees[:, None]) / 2)
    return invert(jnp.eye(len(points)) - alpha * transitions) @ seeds


@dataclass(frozen=True)
class Tpn(MetaLearner):
    """Transductive. Labels spread through a graph of the support images and all the queries."""

    neighbours: int = 20
    alpha: float = 0.99

    name, on_maps = "tpn", True
    paper_protocol = MetaLearner.poster_row

    def __post_init__(self) -> None:
        require(self.neighbours >= 1, "method.neighbours must be 1 or more.")
        require(0 < self.alpha < 1, "method.alpha must be between 0 and 1.")

    @property
    def is_transductive(self) -> bool:
        return True

    def head(self, way: int) -> nn.Module:
        return PropagationHead(way, self.neighbours, self.alpha)
