"""The two residual halves of a pre-norm block."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

from cdfsl_jax.models.attention import Edit, attend, attention_probabilities
from cdfsl_jax.models.fused_attention import fused_attend
from cdfsl_jax.models.lora import Lora
from cdfsl_jax.models.positions import Rotary
from cdfsl_jax.models.precision import dense, is_emulated, keep

ALL_TOKENS, GATED = slice(None), "swiglu"
# Keyed by the `hidden_act` of Hugging Face configs.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    GATED: lambda x: jax.nn.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
}


@dataclass(frozen=True)
class TransformerSpec:
    """`dtype` is that of the matrix products. The residual stream, norms and softmax stay in float32."""

    width: int
    depth: int
    heads: int
    mlp_width: int
    activation: str
    epsilon: float
    causal: bool = False
    layer_scale: bool = False
    dtype: str = "float32"
    fused_attention: str = ""
    """An implementation of `jax.nn.dot_product_attention`, for attention that is neither masked nor edited."""

    def dense(self, features: int, use_bias: bool = True) -> nn.Dense:
        return dense(features, use_bias, self.dtype)

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.epsilon, use_fast_variance=False, dtype=jnp.float32)


class AttentionSublayer(nn.Module):
    spec: TransformerSpec
    lora: Lora | None = None
    rotary: Rotary | None = None

    def setup(self) -> None:
        spec = self.spec
        self.norm, self.qkv, self.out = spec.norm(), spec.dense(3 * spec.width), spec.dense(spec.width)
        if spec.layer_scale:
            self.gain = self.param("gain", nn.initializers.ones, (spec.width,))

    def __call__(
        self,
        tokens: jax.Array,
        dropout_keys: jax.Array | None = None,
        kept: slice = ALL_TOKENS,
        logits: Edit | None = None,
        values: Edit | None = None,
    ) -> jax.Array:
        """Every token is attended to, but only those in `kept` are updated and returned."""
        spec = self.spec
        query, key, value = self._project(tokens, dropout_keys)
        if values:
            value = values(value).astype(value.dtype)
        if spec.fused_attention and not (logits or spec.causal) and kept == ALL_TOKENS:
            mixed = fused_attend(query, key, value, spec.heads, spec.fused_attention)
        else:
            mixed = attend(query[:, kept], key, value, spec.heads, spec.causal, logits)
        output = self.out(mixed)
        return tokens[:, kept] + (output * self.gain if spec.layer_scale else output)

    def probabilities(self, tokens: jax.Array, dropout_keys: jax.Array | None) -> jax.Array:
        query, key, _ = self._project(tokens, dropout_keys)
        return attention_probabilities(query, key, self.spec.heads, self.spec.causal)

    def _project(self, tokens: jax.Array, dropout_keys: jax.Array | None) -> tuple[jax.Array, ...]:
        normed = self.norm(tokens).astype("float32" if is_emulated(self.spec.dtype) else self.spec.dtype)
        query, key, value = jnp.split(self.qkv(normed), 3, axis=-1)
        if self.lora:
            updates = self.lora.update(self.variables["lora"], normed, dropout_keys)
            query, key, value = query + updates[0], key + updates[1], value + updates[2]
        if self.rotary:
            query, key = self.rotary(query, self.spec.heads), self.rotary(key, self.spec.heads)
        return keep(query), keep(key), keep(value)


class MlpSublayer(nn.Module):
    spec: TransformerSpec

    def setup(self) -> None:
        spec, inputs_each = self.spec, 2 if self.spec.activation == GATED else 1
        self.norm, self.up, self.down = spec.norm(), spec.dense(inputs_each * spec.mlp_width), spec.dense(spec.width)
        if spec.layer_scale:
            self.gain = self.param("gain", nn.initializers.ones, (spec.width,))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.finish(tokens, self.activations(tokens))

    def activations(self, tokens: jax.Array) -> jax.Array:
        return ACTIVATIONS[self.spec.activation](keep(self.up(self.norm(tokens))))

    def finish(self, tokens: jax.Array, activations: jax.Array) -> jax.Array:
        output = self.down(activations)
        return tokens + (output * self.gain if self.spec.layer_scale else output)
