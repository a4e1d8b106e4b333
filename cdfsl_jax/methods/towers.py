"""Each tower, split into the frozen part that runs once and the adapted part that runs at every step."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from cdfsl_jax.methods.maple import visual_prompts, with_deep_prompts
from cdfsl_jax.methods.prompts import frozen_text
from cdfsl_jax.methods.sink import ClassTexts, Sink
from cdfsl_jax.methods.vision_pass import VisionPass
from cdfsl_jax.models.attention import AttentionFn, plain_attention
from cdfsl_jax.models.backbone import Backbone, TextEncoder, Tokenized
from cdfsl_jax.models.lora import Lora
from cdfsl_jax.models.text import TextTransformer

Adapters = dict[str, Any]
"""An episode's trainable arrays, keyed by the names in `method.adapters`. An intervention's state is under `sink`."""


@dataclass(frozen=True)
class AdaptedVision:
    backbone: Backbone
    lora: Lora | None
    sink: Sink | None
    has_prompts: bool = False

    @property
    def is_frozen(self) -> bool:
        return not (self.lora or self.sink or self.has_prompts)

    @property
    def first_changed_block(self) -> int:
        depth = self.backbone.vit.spec.depth
        first = min(self.lora.blocks[0] if self.lora else depth, self.sink.first_block if self.sink else depth)
        return 0 if self.has_prompts else first

    def init(self, key: jax.Array) -> Adapters:
        return {"lora_vision": self.lora.init(key, self.backbone.vit.spec.width)} if self.lora else {}

    def encode(self, weights: Any, images: jax.Array) -> jax.Array:
        """The tokens on entry to the first changed block; or the embeddings, if nothing changes the tower."""
        if self.is_frozen:
            return self.backbone.features(weights, images)
        return self.backbone.tokens(weights, images, self.first_changed_block)

    def adapted(self, weights: Any, adapters: Adapters, texts: ClassTexts | None) -> VisionPass:
        """The rest of the tower. The adapters that are left out stay at the pretrained model."""
        return VisionPass(
            self.backbone.vit,
            {**weights, "lora": {"blocks": adapters.get("lora_vision", {})}},
            self.first_changed_block,
            lora=self.lora if "lora_vision" in adapters else None,
            sink=self.sink,
            sink_state=adapters.get("sink"),
            texts=texts,
            prompts=visual_prompts(adapters["maple"]) if "maple" in adapters else None,
        )


@dataclass(frozen=True)
class AdaptedText:
    module: TextTransformer
    lora: Lora | None
    context: slice | None
    """The positions that CoOp or MaPLe trains."""

    @property
    def first_changed_block(self) -> int:
        """At most the second to last, whose output is needed too."""
        return min(self.lora.blocks[0], self.module.spec.depth - 2) if self.lora and not self.context else 0

    def encode(self, text: TextEncoder, tokenized: Tokenized) -> tuple[Any, Any]:
        """The weights that `finish` needs, and its input for every class. A frozen tower leaves no weights."""
        inputs = text.look_up(tokenized.ids), tokenized.ends
        if self.context:
            return text.load_weights(), inputs
        parts = frozen_text((bool(self.lora), self.first_changed_block), text, self._frozen_part, *inputs)
        return (text.load_weights(), tuple(parts)) if self.lora else (None, ClassTexts(*parts))

    def init(self, key: jax.Array) -> Adapters:
        return {"lora_text": self.lora.init(key, self.module.spec.width)} if self.lora else {}

    def context_words(self, classes: Any) -> jax.Array:
        words, _ = classes
        return words[0, self.context]

    def finish(self, weights: Any, adapters: Adapters, classes: Any, dropout_key: jax.Array | None) -> ClassTexts:
        if not (self.lora or self.context):
            return classes
        tokens, ends = classes
        tower = self.module.bind({**weights, "lora": {"blocks": adapters.get("lora_text", {})}})
        attention: AttentionFn = plain_attention
        if self.context:
            prompts = adapters["maple"]["text"] if "maple" in adapters else adapters["coop"][None]
            tokens = tower.embed(jnp.asarray(tokens).at[:, self.context].set(prompts[0]))
            if len(prompts) > 1:
                attention = with_deep_prompts(attention, prompts, self.context)
        keys = None if dropout_key is None else row_keys(dropout_key, len(tokens))
        by_block = tower.read_blocks(
            tokens, ends, start=self.first_changed_block, lora=self.lora, dropout_keys=keys, attention_fn=attention
        )
        return ClassTexts(*by_block[-2:])

    def _frozen_part(self, weights: Any, words: jax.Array, ends: jax.Array) -> Any:
        tower = self.module.bind(weights)
        if self.lora:
            return tower.run_blocks(tower.embed(words), stop=self.first_changed_block), ends
        return ClassTexts(*tower.read_blocks(tower.embed(words), ends)[-2:])


def row_keys(key: jax.Array, rows: int) -> jax.Array:
    return jax.vmap(partial(jax.random.fold_in, key))(jnp.arange(rows))
