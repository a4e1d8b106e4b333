"""The stack of pre-norm blocks that every tower shares."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp

from cdfsl_jax.models.attention import AttentionFn, attend, plain_attention
from cdfsl_jax.models.lora import Lora

_ALL = slice(None)
# Keyed by the `hidden_act` of Hugging Face configs.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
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

    def dense(self, features: int, name: str | None = None, use_bias: bool = True) -> nn.Dense:
        return nn.Dense(features, use_bias=use_bias, dtype=self.dtype, name=name)

    def norm(self, name: str | None = None) -> nn.LayerNorm:
        return nn.LayerNorm(self.epsilon, use_fast_variance=False, dtype=jnp.float32, name=name)


class AttentionSublayer(nn.Module):
    spec: TransformerSpec
    lora: Lora | None = None

    @nn.compact
    def __call__(self, tokens: jax.Array, dropout_keys: jax.Array | None = None, kept: slice = _ALL) -> jax.Array:
        """Every token is attended to, but only those in `kept` are updated and returned."""
        spec = self.spec
        normed = spec.norm("norm")(tokens).astype(spec.dtype)
        query, key, value = einops.rearrange(spec.dense(3 * spec.width, "qkv")(normed), "b t (j d) -> j b t d", j=3)
        if self.lora:
            updates = self.lora.update(self.variables["lora"], normed, dropout_keys)
            query, key, value = query + updates[0], key + updates[1], value + updates[2]
        output = spec.dense(spec.width, "out")(attend(query[:, kept], key, value, spec.heads, spec.causal))
        if spec.layer_scale:
            output *= self.param("gain", nn.initializers.ones, (spec.width,))
        return tokens[:, kept] + output


class MlpSublayer(nn.Module):
    spec: TransformerSpec

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        spec = self.spec
        hidden = spec.dense(spec.mlp_width, "up")(spec.norm("norm")(tokens))
        # Recomputing the activation is cheaper than keeping its several wide intermediates for the gradient.
        output = spec.dense(spec.width, "down")(jax.checkpoint(ACTIVATIONS[spec.activation], prevent_cse=False)(hidden))
        if spec.layer_scale:
            output *= self.param("gain", nn.initializers.ones, (spec.width,))
        return tokens + output


class BlocksOutput(NamedTuple):
    tokens: jax.Array
    carry: Any
    taps: Any
    """`tap(tokens)` after each block that ran, stacked."""


class Transformer(nn.Module):
    """Blocks whose weights are stacked on a leading axis, so that any range of them compiles as one scan."""

    spec: TransformerSpec

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        *,
        start: int = 0,
        stop: int | None = None,
        lora: Lora | None = None,
        dropout_keys: jax.Array | None = None,
        attention_fn: AttentionFn = plain_attention,
        carry: Any = None,
        tap: Callable[[jax.Array], Any] = lambda tokens: None,
        kept: slice = _ALL,
    ) -> BlocksOutput:
        """Runs blocks `start` to `stop - 1`. With `lora`, the adapters are read from the `lora` collection.

        `kept` is for a single block, of whose output only those tokens are needed.
        """
        spec = self.spec
        attention, mlp = AttentionSublayer(spec, lora, parent=None), MlpSublayer(spec, parent=None)
        layers = {
            "index": jnp.arange(spec.depth),
            "attention": self._stacked("attention", AttentionSublayer(spec, parent=None)),
            "mlp": self._stacked("mlp", mlp),
            "lora": lora.spread(self.variables["lora"], spec.depth) if lora else {},
        }

        def block(state: tuple[jax.Array, Any], layer: Any) -> tuple[tuple[jax.Array, Any], Any]:
            keys = dropout_keys
            if keys is not None:
                keys = jax.vmap(jax.random.fold_in, (0, None))(keys, layer["index"])
            variables = {"params": layer["attention"], "lora": layer["lora"]}
            default: Any = partial(attention.apply, variables, dropout_keys=keys, kept=kept)
            attended, carry = attention_fn(state[0], layer["index"], state[1], default)
            output: Any = mlp.apply({"params": layer["mlp"]}, attended)
            return (output, carry), tap(output)

        if kept == _ALL:
            (tokens, carry), taps = jax.lax.scan(block, (tokens, carry), jax.tree.map(lambda x: x[start:stop], layers))
        else:
            (tokens, carry), taps = block((tokens, carry), jax.tree.map(lambda x: x[start], layers))
        return BlocksOutput(tokens, carry, taps)

    def _stacked(self, name: str, sublayer: nn.Module) -> Any:
        def init(key: jax.Array) -> Any:
            tokens = jnp.zeros((1, 1, self.spec.width))
            return jax.vmap(lambda key: sublayer.init(key, tokens)["params"])(jax.random.split(key, self.spec.depth))

        return self.variable("params", name, lambda: init(self.make_rng("params"))).value
