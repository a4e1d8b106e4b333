"""One text tower for CLIP, SigLIP2 and PE-Core."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from cdfsl_jax.models.sublayers import TransformerSpec
from cdfsl_jax.models.transformer import Transformer


class TextTransformer(nn.Module):
    """Maps word vectors to embeddings. The table of word vectors is not part of it, and never reaches a device."""

    spec: TransformerSpec
    context_length: int
    projection_width: int
    projection_bias: bool

    def setup(self) -> None:
        self.positions = self.param("positions", nn.initializers.normal(0.02), (self.context_length, self.spec.width))
        self.blocks = Transformer(self.spec)
        self.final_norm = self.spec.norm()
        self.projection = self.spec.dense(self.projection_width, use_bias=self.projection_bias)

    def __call__(self, words: jax.Array, ends: jax.Array) -> jax.Array:
        """[n, t, d] word vectors to [n, e], read at the positions `ends` [n]."""
        return self.read_blocks(self.embed(words), ends)[-1]

    def embed(self, words: jax.Array) -> jax.Array:
        return words + self.positions[: words.shape[1]]

    def run_blocks(self, tokens: jax.Array, stop: int) -> jax.Array:
        return self.blocks(tokens, stop=stop).tokens

    def read_blocks(self, tokens: jax.Array, ends: jax.Array, **block_options: Any) -> jax.Array:
        """The embeddings [l, n, e] that the tower would give if it ended after each block that runs."""
        rows = jnp.arange(len(tokens))
        at_ends = self.blocks(tokens, tap=lambda output: output[rows, ends], **block_options).taps
        return self.projection(self.final_norm(at_ends)).astype(jnp.float32)
