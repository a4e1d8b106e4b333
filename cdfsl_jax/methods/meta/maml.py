"""Model-agnostic meta-learning (Finn, Abbeel and Levine, ICML 2017).

An episode starts from one backbone and one linear classifier, and takes plain gradient steps with all their weights on
the support set. Pre-training moves that start so that five such steps give a low loss on the queries. BatchNorm always
takes the statistics of the batch at hand, so a query's prediction depends on the other queries.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import optax

from cdfsl_jax.adaptation.objectives import cross_entropy, gradient_descent
from cdfsl_jax.adaptation.recipe import Setting
from cdfsl_jax.core.errors import require_non_negative
from cdfsl_jax.core.method import Method, Task
from cdfsl_jax.methods.meta.learner import MetaLearner, Source
from cdfsl_jax.models.backbone import Backbone
from cdfsl_jax.models.pretrained import split_head, with_head

_SOURCE_STEPS = 5


class LinearHead(nn.Module):
    way: int

    @nn.compact
    def __call__(self, support: Any, labels: Any, queries: jax.Array, batch_statistics: bool) -> jax.Array:
        return nn.Dense(self.way, kernel_init=nn.initializers.zeros)(queries)


@dataclass(frozen=True)
class Maml(MetaLearner):
    """Fine-tunes a whole model from a learned start. On a model with BatchNorm, it is transductive."""

    steps: int = 10
    learning_rate: float = 0.01
    """Pre-training uses the default."""

    name = "maml"
    paper_protocol = MetaLearner.poster_row

    def __post_init__(self) -> None:
        require_non_negative(self, "method", "learning_rate")

    def head(self, way: int) -> nn.Module:
        return LinearHead(way)

    def source_episode(
        self, backbone: Backbone, settings: Source, variables: Any, task: Task, query_labels: jax.Array, train: bool
    ) -> tuple[jax.Array, jax.Array, Any]:
        model, params = partial(self._logits, backbone, settings.way, variables), variables["params"]
        gradient_at = jax.jit(jax.grad(lambda params: cross_entropy(model(params, task.support)[0], task.labels)))
        for _ in range(_SOURCE_STEPS):  # Convolutions have a far slower gradient inside a scan.
            gradient = gradient_at(params if settings.second_order else jax.lax.stop_gradient(params))
            params = optax.tree.add_scale(params, -self.learning_rate, gradient)
        logits, statistics = model(params, task.queries)
        return cross_entropy(logits, query_labels), logits, statistics

    def build(self, setting: Setting) -> Method:
        model, weights = partial(self._logits, setting.backbone, setting.way), setting.backbone.load_weights()

        def start(frozen: Any, task: Task, key: jax.Array) -> Any:
            return optax.tree.cast(frozen["params"], "float32")

        def loss(frozen: Any, params: Any, task: Task, key: jax.Array) -> jax.Array:
            return cross_entropy(model(frozen, params, task.support)[0], task.labels)

        return Method(
            lambda frozen, state, task, queries: model(frozen, state.parameters, queries)[0],
            *gradient_descent(start, loss, optax.sgd(self.learning_rate)),
            steps=self.steps,
            frozen=with_head(weights, self.trained_head(setting, weights)),
            transductive="batch_stats" in weights,
        )

    def _logits(self, backbone: Backbone, way: int, variables: Any, params: Any, images: jax.Array) -> Any:
        weights, head = split_head({**variables, "params": params})
        features, statistics = backbone.training_features(weights, images)
        return self.head(way).apply(head, None, None, features, True), statistics
