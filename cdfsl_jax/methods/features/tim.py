"""Transductive information maximisation, by gradient descent (Boudiaf et al., NeurIPS 2020).

With embeddings z of length 1 and p = softmax(-temperature / 2 * |z - w|^2), the weights w start as the prototypes, and
Adam minimises

    support_weight * CE(support) - H(the queries' mean p) + entropy_weight * (the queries' mean H(p))
"""

from dataclasses import dataclass
from typing import Any

import jax
import optax

from cdfsl_jax import InputError, Method, Predictor, Setting, Task, class_means, cross_entropy, gradient_descent, unit


@dataclass(frozen=True)
class Tim:
    """Transductive. It favours labellings that are sure of each query and give every class an equal share."""

    steps: int = 1000
    learning_rate: float = 1e-4
    temperature: float = 15.0
    support_weight: float = 0.1
    entropy_weight: float = 0.1

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if not 0 <= value < float("inf"):
                raise InputError(f"method.{key} must be a finite number, 0 or more.")

    def build(self, setting: Setting) -> Method:
        def logits(weights: jax.Array, embeddings: jax.Array) -> jax.Array:
            return self.temperature * (unit(embeddings) @ weights.T - (weights**2).sum(axis=1) / 2)

        def start(frozen: Any, task: Task, key: jax.Array) -> jax.Array:
            return class_means(unit(task.support), task.labels, setting.way)

        def loss(frozen: Any, weights: jax.Array, task: Task, key: jax.Array) -> jax.Array:
            queries = logits(weights, task.queries)
            probabilities = jax.nn.softmax(queries)
            entropy = optax.softmax_cross_entropy(queries, probabilities).mean()
            spread = jax.scipy.special.entr(probabilities.mean(axis=0) + 1e-12).sum()
            fit = cross_entropy(logits(weights, task.support), task.labels)
            return self.support_weight * fit - spread + self.entropy_weight * entropy

        predict = Predictor(
            lambda frozen, state, task, queries: logits(state.parameters, queries),
            lambda state, task: {"weights": state.parameters},
        )
        return Method(
            predict,
            *gradient_descent(start, loss, optax.adam(self.learning_rate)),
            steps=self.steps,
            encode=setting.backbone.features,
            frozen=setting.backbone.load_weights(),
            predict_unseen=predict,
            transductive=True,
            cache=True,
        )
