"""One vision transformer for CLIP, SigLIP2 and DINOv2."""

from typing import Any, Literal

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp

from cdfsl_jax.models.attention import attend
from cdfsl_jax.models.transformer import BlocksOutput, MlpSublayer, Transformer, TransformerSpec


class AttentionPool(nn.Module):
    """A learned probe attends to the tokens, and a residual MLP follows."""

    spec: TransformerSpec

    def setup(self) -> None:
        self.probe = self.param("probe", nn.initializers.normal(0.02), (self.spec.width,))
        self.query, self.key, self.value, self.out = (self.spec.dense(self.spec.width) for _ in range(4))
        self.mlp = MlpSublayer(self.spec)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        query = einops.repeat(self.query(self.probe), "d -> b 1 d", b=len(tokens))
        return self._finish(attend(query, self.key(tokens), self.value(tokens), self.spec.heads)[:, 0])

    def each_alone(self, tokens: jax.Array) -> jax.Array:
        """Pools every token by itself. Attention to a single token returns its value."""
        return self._finish(self.value(tokens))

    def _finish(self, values: jax.Array) -> jax.Array:
        return self.mlp(self.out(values).astype(jnp.float32))


class VisionTransformer(nn.Module):
    """Maps normalised images to embeddings. `embed`, `run_blocks` and `pool` run the stages separately."""

    spec: TransformerSpec
    image_size: int
    patch_size: int
    pooling: Literal["class_token", "attention"]
    patch_bias: bool = True
    norm_before_blocks: bool = False
    projection_width: int | None = None

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def first_patch(self) -> int:
        """The position of the first patch in the sequence of tokens."""
        return int(self.pooling == "class_token")

    def setup(self) -> None:
        spec, normal = self.spec, nn.initializers.normal(0.02)
        self.patch_embedding = spec.dense(spec.width, use_bias=self.patch_bias)
        self.positions = self.param("positions", normal, (self.first_patch + self.patches, spec.width))
        if self.pooling == "class_token":
            self.class_token = self.param("class_token", normal, (spec.width,))
        else:
            self.head = AttentionPool(spec)
        if self.norm_before_blocks:
            self.first_norm = spec.norm()
        self.blocks = Transformer(spec)
        self.final_norm = spec.norm()
        if self.projection_width:
            self.projection = spec.dense(self.projection_width, use_bias=False)

    def __call__(self, pixels: jax.Array, **block_options: Any) -> jax.Array:
        return self.finish(self.embed(pixels), **block_options)

    def embed(self, pixels: jax.Array) -> jax.Array:
        """[b, height, width, 3] to the first block's input [b, t, d]."""
        size = self.patch_size
        covered = self.image_size // size * size
        # A matrix product, because a convolution is slow under `vmap` and `scan`.
        patches = einops.rearrange(
            pixels[:, :covered, :covered], "b (row y) (column x) rgb -> b (row column) (y x rgb)", y=size, x=size
        )
        tokens = self.patch_embedding(patches).astype(jnp.float32)
        if self.pooling == "class_token":
            tokens = jnp.concatenate([einops.repeat(self.class_token, "d -> b 1 d", b=len(tokens)), tokens], axis=1)
        tokens += self.positions
        return self.first_norm(tokens) if self.norm_before_blocks else tokens

    def run_blocks(self, tokens: jax.Array, **block_options: Any) -> BlocksOutput:
        """Takes the keyword arguments of `Transformer`, among them the attention function."""
        return self.blocks(tokens, **block_options)

    def finish(self, tokens: jax.Array, *, start: int = 0, **block_options: Any) -> jax.Array:
        """The input of block `start` to embeddings. The last block skips the tokens that pooling would drop."""
        if self.pooling != "class_token" or "attention_fn" in block_options:
            return self.pool(self.run_blocks(tokens, start=start, **block_options).tokens)
        last = self.spec.depth - 1
        if start < last:
            tokens = self.run_blocks(tokens, start=start, stop=last, **block_options).tokens
        return self.pool(self.run_blocks(tokens, start=last, kept=slice(1), **block_options).tokens)

    def pool(self, tokens: jax.Array) -> jax.Array:
        """The last block's output [b, t, d] to embeddings [b, e]."""
        if self.pooling == "class_token":
            return self._project(self.final_norm(tokens[:, 0]))
        return self._project(self.head(self.final_norm(tokens)))

    def project_tokens(self, tokens: jax.Array) -> jax.Array:
        """Sends each token alone into the embedding space: [b, t, d] to [b, t, e]."""
        normed = self.final_norm(tokens)
        return self._project(normed if self.pooling == "class_token" else self.head.each_alone(normed))

    def _project(self, features: jax.Array) -> jax.Array:
        return self.projection(features).astype(jnp.float32) if self.projection_width else features
