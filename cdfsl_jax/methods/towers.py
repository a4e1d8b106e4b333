"""Each tower, split into the frozen part that runs once and the adapted part that runs at every step."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from cdfsl_jax.methods.prompts import for_all_classes
from cdfsl_jax.methods.sink import ClassTexts, Sink
from cdfsl_jax.models.backbone import Backbone, TextEncoder, Tokenized
from cdfsl_jax.models.lora import Lora
from cdfsl_jax.models.text import TextTransformer

Adapters = dict[str, Any]
"""An episode's trainable arrays, keyed by the names in `method.adapters`."""


@dataclass(frozen=True)
class AdaptedVision:
    backbone: Backbone
    lora: Lora | None
    sink: Sink | None

    @property
    def first_changed_block(self) -> int:
        depth = self.backbone.vit.spec.depth
        return min(self.lora.blocks[0] if self.lora else depth, self.sink.first_block if self.sink else depth)

    def init(self, key: jax.Array) -> Adapters:
        return {"lora_vision": self.lora.init(key, self.backbone.vit.spec.width)} if self.lora else {}

    def encode(self, weights: Any, images: jax.Array) -> jax.Array:
        """The tokens on entry to the first changed block; or the embeddings, if nothing changes the tower."""
        if not (self.lora or self.sink):
            return self.backbone.features(weights, images)
        vision = self.backbone.vit.bind(weights)
        return vision.run_blocks(vision.embed(self.backbone.normalize(images)), stop=self.first_changed_block).tokens

    def finish(
        self, weights: Any, adapters: Adapters, encoded: jax.Array, texts: ClassTexts, dropout_keys: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        """The embeddings of encoded images, and the last carry of the sink's attention function."""
        if not (self.lora or self.sink):
            return encoded, None
        options: dict[str, Any] = {"start": self.first_changed_block, "lora": self.lora, "dropout_keys": dropout_keys}
        if self.sink:
            options["attention_fn"], options["carry"] = self.sink.prepare(weights, texts, encoded)
        vision = self.backbone.vit.bind({**weights, "lora": {"blocks": adapters.get("lora_vision", {})}})
        output = vision.run_blocks(encoded, **options)
        return vision.pool(output.tokens), output.carry


@dataclass(frozen=True)
class AdaptedText:
    module: TextTransformer
    lora: Lora | None
    context: slice | None
    """The positions that CoOp trains."""

    @property
    def first_changed_block(self) -> int:
        """At most the second to last, whose output is needed too."""
        return min(self.lora.blocks[0], self.module.spec.depth - 2) if self.lora and not self.context else 0

    def encode(self, text: TextEncoder, tokenized: Tokenized) -> tuple[Any, Any]:
        """The weights that `finish` needs, and its input for every class. A frozen tower leaves no weights."""
        weights, words = text.load_weights(), text.look_up(tokenized.ids)
        if self.context:
            return weights, (words, tokenized.ends)
        return weights if self.lora else None, for_all_classes(self._frozen_part, weights, words, tokenized.ends)

    def init(self, classes: Any, key: jax.Array) -> Adapters:
        adapters: Adapters = {"lora_text": self.lora.init(key, self.module.spec.width)} if self.lora else {}
        if self.context:
            words, _ = classes
            adapters["coop"] = words[0, self.context]
        return adapters

    def finish(self, weights: Any, adapters: Adapters, classes: Any, dropout_key: jax.Array | None) -> ClassTexts:
        if not (self.lora or self.context):
            return classes
        tokens, ends = classes
        tower = self.module.bind({**weights, "lora": {"blocks": adapters.get("lora_text", {})}})
        if self.context:
            tokens = tower.embed(jnp.asarray(tokens).at[:, self.context].set(adapters["coop"]))
        keys = None if dropout_key is None else row_keys(dropout_key, len(tokens))
        by_block = tower.read_blocks(tokens, ends, start=self.first_changed_block, lora=self.lora, dropout_keys=keys)
        return ClassTexts(*by_block[-2:])

    def _frozen_part(self, weights: Any, words: jax.Array, ends: jax.Array) -> Any:
        tower = self.module.bind(weights)
        if self.lora:
            return tower.run_blocks(tower.embed(words), stop=self.first_changed_block), ends
        return ClassTexts(*tower.read_blocks(tower.embed(words), ends)[-2:])


def row_keys(key: jax.Array, rows: int) -> jax.Array:
    return jax.vmap(partial(jax.random.fold_in, key))(jnp.arange(rows))
