"""What the meta-learners share: a head on a backbone, in pre-training and in the engine."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from cdfsl_jax.adaptation.objectives import cross_entropy
from cdfsl_jax.adaptation.recipe import Paper, Setting
from cdfsl_jax.core.errors import require, require_choice
from cdfsl_jax.core.method import Method, Predictor, Task
from cdfsl_jax.methods.papers import AWCOL
from cdfsl_jax.models.backbone import Backbone
from cdfsl_jax.models.pretrained import DEFAULT_WORKDIR, model_folder, split_head, with_head
from cdfsl_jax.models.resnet import ResNet

_BYTES_A_PAIR = 2000  # Of support images, in a query's graph, which is the most that a head holds.


class Source(NamedTuple):
    """What a meta-learner reads of a pre-training's settings."""

    way: int
    second_order: bool


@dataclass(frozen=True)
class MetaLearner:
    """The base of their recipes. `name` is both the `method.name` and the `training.objective`."""

    name: ClassVar[str]
    on_maps: ClassVar[bool] = False
    """Whether the head takes a ResNet's last maps [b, y, x, c]. Another model's embedding is a map of one position."""

    def head(self, way: int) -> nn.Module:
        """From `(support, labels, queries, batch_statistics)` to the queries' logits."""
        raise NotImplementedError

    def loss(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return cross_entropy(logits, labels)

    @property
    def batch_statistics(self) -> bool:
        """Whether the head's BatchNorm takes the statistics of a target episode."""
        return False

    @property
    def is_transductive(self) -> bool:
        return self.batch_statistics

    @property
    def usual_settings(self) -> dict[str, Any]:
        model = model_folder(DEFAULT_WORKDIR / self.name, 0)
        return {"model.name": str(model), "data.view": "crop", "episodes.count": 600}

    def poster_row(self, shot: int, on_pretraining: bool) -> Paper:
        return replace(AWCOL, pretraining={**AWCOL.pretraining, "training.objective": self.name})

    def encode(self, backbone: Backbone, weights: Any, images: jax.Array, train: bool = False) -> tuple[Any, Any]:
        """The head's inputs, and the new running statistics."""
        if self.on_maps and isinstance(backbone.module, ResNet):
            pixels = backbone.normalize(images)
            return backbone.module.apply(weights, pixels, backbone.depth, train, method="before", mutable="batch_stats")
        features, statistics = backbone.embed(weights, images, train)
        return features[:, None, None] if self.on_maps else features, statistics

    def new_head(self, backbone: Backbone, weights: Any, way: int, key: jax.Array) -> Any:
        images = jax.ShapeDtypeStruct((way, backbone.image_size, backbone.image_size, 3), jnp.uint8)
        inputs = jnp.zeros(jax.eval_shape(lambda *x: self.encode(backbone, *x)[0], weights, images).shape)
        return self.head(way).init(key, inputs, jnp.arange(way), inputs, False)

    def trained_head(self, setting: Setting, weights: Any) -> Any:
        backbone, way = setting.backbone, setting.way
        head = backbone.load_head()
        wanted = jax.eval_shape(lambda key: self.new_head(backbone, weights, way, key), jax.random.key(0))
        require(
            jax.tree.map(jnp.shape, head) == jax.tree.map(jnp.shape, wanted),
            f"{backbone.name} has no head of {self.name} for {way} classes at {backbone.image_size} px. "
            f"Make one with configs/pretrain.py and --config.training.objective={self.name}.",
        )
        return head

    def source_episode(
        self, backbone: Backbone, settings: Source, variables: Any, task: Task, query_labels: jax.Array, train: bool
    ) -> tuple[jax.Array, jax.Array, Any]:
        """From pixels to the loss, the queries' logits and the new running statistics."""
        weights, head = split_head(variables)
        inputs, statistics = self.encode(backbone, weights, jnp.concatenate([task.support, task.queries]), train)
        support, queries = jnp.split(inputs, [len(task.labels)])
        logits, own = self._apply(settings.way, head, support, task.labels, queries, train or self.batch_statistics)
        return self.loss(logits, query_labels), logits, with_head(statistics, own)

    def build(self, setting: Setting) -> Method:
        def predict(frozen: Any, state: None, task: Task, queries: jax.Array) -> jax.Array:
            return self._apply(setting.way, frozen[1], task.support, task.labels, queries, self.batch_statistics)[0]

        weights = setting.backbone.load_weights()
        return Method(
            Predictor(predict, lambda state, task: {"support": task.support, "labels": task.labels}),
            encode=lambda frozen, images: self.encode(setting.backbone, frozen[0], images)[0],
            frozen=(weights, self.trained_head(setting, weights)),
            transductive=self.is_transductive,
            cache=True,
            bytes_a_query=_BYTES_A_PAIR * (setting.way * setting.shot) ** 2,
        )

    def _apply(self, way: int, head: Any, *inputs: Any) -> Any:
        return self.head(way).apply(head, *inputs, mutable="batch_stats")


class WithBatchNorm(MetaLearner):
    """One whose head has BatchNorm, and whose field `batch_norm` chooses its statistics."""

    if TYPE_CHECKING:  # Each subclass declares it, with its own default.
        batch_norm: str

    def __post_init__(self) -> None:
        require_choice("method.batch_norm", self.batch_norm, ("batch", "source"))

    @property
    def batch_statistics(self) -> bool:
        return self.batch_norm == "batch"


def normalized(inputs: jax.Array, batch_statistics: bool) -> jax.Array:
    """BatchNorm with PyTorch's momentum, inside a compact module."""
    return nn.BatchNorm(not batch_statistics, momentum=0.9)(inputs)


def score_maps(convolved: jax.Array, filters: int, batch_statistics: bool) -> jax.Array:
    """Maps [b, y, x, c] that have had one convolution to a number each: two convolutional blocks, two dense layers."""

    def finish_block(maps: jax.Array) -> jax.Array:
        return nn.max_pool(nn.relu(normalized(maps, batch_statistics)), (2, 2), (2, 2), "SAME")

    maps = finish_block(nn.Conv(filters, (3, 3), use_bias=False)(finish_block(convolved)))
    hidden = nn.relu(nn.Dense(8)(maps.reshape(len(maps), -1)))
    return nn.Dense(1)(hidden)[:, 0]
