"""An image encoder, split into the frozen part that runs once and the part that learns."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from cdfsl_jax.errors import require
from cdfsl_jax.methods.adapters import MAX_RANK
from cdfsl_jax.methods.interventions import check_sink_name
from cdfsl_jax.methods.microbatch import map_chunks
from cdfsl_jax.methods.sink import ClassTexts, Sink
from cdfsl_jax.methods.vision_pass import VisionPass
from cdfsl_jax.models.backbone import Backbone
from cdfsl_jax.models.lora import Lora
from cdfsl_jax.models.resnet import ResNet

_LORA_ALPHA = 8.0
_EMBEDDING_PARTS = ("patch_embedding", "positions", "class_token", "first_norm")


@dataclass(frozen=True)
class LearnerConfig:
    """How one model learns. The defaults are Adam on every weight."""

    learning_rate: float = 1e-3
    last_blocks: int = 0
    """How many blocks learn, counted from the output. 0 is the whole model."""
    lora_rank: int = 0
    """Above 0, a ViT learns through LoRA on q, k and v of those blocks, and its weights stay frozen."""
    sink: str = "none"

    def check(self, key: str) -> None:
        require(0 <= self.learning_rate < math.inf, f"{key}.learning_rate must be a finite number, 0 or more.")
        require(self.last_blocks >= 0, f"{key}.last_blocks must be 1 or more, or 0 for the whole model.")
        require(0 <= self.lora_rank <= MAX_RANK, f"{key}.lora_rank must be from 1 to {MAX_RANK}, or 0 for no LoRA.")
        check_sink_name(f"{key}.sink", self.sink)

    def check_fits(self, key: str, backbone: Backbone) -> None:
        depth = backbone.module.spec.depth
        require(
            self.last_blocks <= depth,
            f"{key}.last_blocks is {self.last_blocks}, but {backbone.name} has {depth} blocks. Lower it.",
        )
        require(
            not (isinstance(backbone.module, ResNet) and self.lora_rank),
            f"LoRA needs a vision transformer, and {backbone.name} is a ResNet. Set {key}.lora_rank to 0.",
        )


class Learner(Protocol):
    def encode(self, weights: Any, images: jax.Array) -> jax.Array:
        """uint8 images to the input of the first part that learns."""

    def init(self, weights: Any, support: jax.Array, texts: ClassTexts | None, key: jax.Array) -> Any:
        """The arrays that learn, in float32, with any state of the intervention."""

    def features(self, weights: Any, learned: Any, encoded: jax.Array, texts: ClassTexts | None) -> jax.Array:
        """The embeddings of all of an episode's encoded images."""

    def frozen_features(self, weights: Any, encoded: jax.Array) -> jax.Array:
        """Those of the pretrained model: no adapter, no intervention, and the source's BatchNorm statistics."""


def make_learner(
    backbone: Backbone, config: LearnerConfig, *, sink: Sink | None, batch_statistics: bool, microbatch: int
) -> Learner:
    module, depth = backbone.module, backbone.module.spec.depth
    start = depth - (config.last_blocks or depth)
    if isinstance(module, ResNet):
        return _ResNetLearner(backbone, module, start, not config.last_blocks, batch_statistics)
    lora = Lora(tuple(range(start, depth)), config.lora_rank, _LORA_ALPHA) if config.lora_rank else None
    return _VitLearner(backbone, start, not (config.last_blocks or lora), lora, sink, microbatch)


@dataclass(frozen=True)
class _ResNetLearner:
    """Takes an episode in one batch, which batch statistics need. Frozen blocks keep the source's statistics."""

    backbone: Backbone
    module: ResNet
    start: int
    whole: bool
    batch_statistics: bool

    def encode(self, weights: Any, images: jax.Array) -> jax.Array:
        if self.whole:
            return images
        resnet = self.module.bind(weights)
        return resnet.run_blocks(resnet.embed(self.backbone.normalize(images)), stop=self.start)

    def init(self, weights: Any, support: jax.Array, texts: ClassTexts | None, key: jax.Array) -> Any:
        params, blocks = weights["params"], range(self.start, self.module.spec.depth)
        return _in_float32(params if self.whole else {f"blocks_{i}": params[f"blocks_{i}"] for i in blocks})

    def features(self, weights: Any, learned: Any, encoded: jax.Array, texts: ClassTexts | None) -> jax.Array:
        return self._finish({**weights, "params": weights["params"] | learned}, encoded, self.batch_statistics)

    def frozen_features(self, weights: Any, encoded: jax.Array) -> jax.Array:
        return self._finish(weights, encoded, batch_statistics=False)

    def _finish(self, weights: Any, maps: jax.Array, batch_statistics: bool) -> jax.Array:
        resnet = self.module.bind(weights, mutable="batch_stats")  # The running statistics that result are dropped.
        if self.whole:
            maps = resnet.embed(self.backbone.normalize(maps), batch_statistics)
        return resnet.pool(resnet.run_blocks(maps, start=self.start, batch_statistics=batch_statistics))


@dataclass(frozen=True)
class _VitLearner:
    backbone: Backbone
    start: int
    whole: bool
    lora: Lora | None
    sink: Sink | None
    microbatch: int

    @property
    def _first_changed_block(self) -> int:
        return min(self.start, self.sink.first_block) if self.sink else self.start

    def encode(self, weights: Any, images: jax.Array) -> jax.Array:
        return images if self.whole else self.backbone.tokens(weights, images, self._first_changed_block)

    def init(self, weights: Any, support: jax.Array, texts: ClassTexts | None, key: jax.Array) -> Any:
        pretrained = VisionPass(self.backbone.vit, weights, self._first_changed_block, sink=self.sink, texts=texts)
        state = pretrained.start_sink(self._tokens(weights, support), jax.random.fold_in(key, 1), self.microbatch)
        if self.lora:
            return self.lora.init(key, self.backbone.vit.spec.width) | state
        params = {name: part for name, part in weights["params"].items() if self.whole or name not in _EMBEDDING_PARTS}
        blocks = jax.tree.map(lambda stacked: stacked[self.start :], params["blocks"])
        return _in_float32(params | {"blocks": blocks}) | state

    def features(self, weights: Any, learned: Any, encoded: jax.Array, texts: ClassTexts | None) -> jax.Array:
        params, learned = weights["params"], dict(learned)
        sink_state = learned.pop("sink", None)
        if self.lora:
            variables = {"params": params, "lora": {"blocks": learned}}
        else:
            join = lambda stacked, ours: jnp.concatenate([stacked[: self.start], ours])  # noqa: E731
            variables = {
                "params": params | learned | {"blocks": jax.tree.map(join, params["blocks"], learned["blocks"])}
            }
        adapted = VisionPass(
            self.backbone.vit, variables, self._first_changed_block, self.lora, self.sink, sink_state, texts
        )
        return self._in_chunks(lambda chunk: adapted.embeddings(self._tokens(variables, chunk)), encoded)

    def frozen_features(self, weights: Any, encoded: jax.Array) -> jax.Array:
        vit, start = self.backbone.vit.bind(weights), self._first_changed_block
        return self._in_chunks(lambda chunk: vit.finish(self._tokens(weights, chunk), start=start), encoded)

    def _tokens(self, variables: Any, encoded: jax.Array) -> jax.Array:
        return self.backbone.tokens(variables, encoded, 0) if self.whole else encoded

    def _in_chunks(self, function: Any, encoded: jax.Array) -> jax.Array:
        """The loss needs every embedding first, so a chunk is computed again for its gradient."""
        depth = self.backbone.vit.spec.depth
        limit = self.microbatch * depth // (depth - self._first_changed_block)  # Fewer blocks leave room for more.
        return function(encoded) if len(encoded) <= limit else map_chunks(jax.checkpoint(function), encoded, limit)


def _in_float32(params: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(jnp.float32), params)
