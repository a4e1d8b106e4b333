"""Scaled dot-product attention, and the functions through which a method may change a block."""

from collections.abc import Callable
from typing import Any, Protocol

import einops
import jax
import jax.numpy as jnp

from cdfsl_jax.models.precision import einsum

Edit = Callable[[jax.Array], jax.Array]


class Sublayer(Protocol):
    """A block's own `x + attention(layer_norm(x))`, with its adapters."""

    def __call__(self, tokens: jax.Array, *, logits: Edit | None = None, values: Edit | None = None) -> jax.Array:
        """`logits` may edit the attention logits [b, h, t, t], and `values` the values [b, t, d]."""

    def probabilities(self, tokens: jax.Array) -> jax.Array:
        """The unedited attention [b, h, t, t]. Each row sums to 1."""


class AttentionFn(Protocol):
    """Stands in for the residual attention sublayer of every block that runs.

    Args:
        tokens: the residual stream [b, t, d] on entry to the block.
        index: the block's number from 0. It is traced, because blocks run in a scan: branch with `jax.lax.cond`.
        carry: any pytree of fixed shapes, handed from block to block and returned by the tower.
        default: the block's own sublayer.

    Returns:
        The new residual stream and the new carry.
    """

    def __call__(self, tokens: jax.Array, index: jax.Array, carry: Any, default: Sublayer) -> tuple[jax.Array, Any]: ...


NeuronFn = Callable[[jax.Array, jax.Array, Any], tuple[jax.Array, Any]]
"""`(activations [b, t, m] inside a block's MLP, index, carry)` to new activations and the new carry."""


def plain_attention(tokens: jax.Array, index: jax.Array, carry: Any, default: Sublayer) -> tuple[jax.Array, Any]:
    return default(tokens), carry


def attention_probabilities(
    query: jax.Array, key: jax.Array, heads: int, causal: bool = False, edit: Edit | None = None
) -> jax.Array:
    """[b, t, d] and [b, s, d] to [b, h, t, s], in float32."""
    query, key = (einops.rearrange(x, "b t (h c) -> b h t c", h=heads) for x in (query, key))
    logits = einsum("bhtc,bhsc->bhts", query * query.shape[-1] ** -0.5, key, preferred_element_type=jnp.float32)
    if edit:
        logits = edit(logits)
    if causal:
        logits = jnp.where(jnp.tri(logits.shape[-1], dtype=bool), logits, -jnp.inf)
    return jax.nn.softmax(logits)


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, heads: int, causal: bool = False, edit: Edit | None = None
) -> jax.Array:
    """Multi-head attention on [b, t, d] arrays."""
    probabilities = attention_probabilities(query, key, heads, causal, edit).astype(value.dtype)
    mixed = einsum("bhts,bhsc->bhtc", probabilities, einops.rearrange(value, "b t (h c) -> b h t c", h=heads))
    return einops.rearrange(mixed, "b h t c -> b t (h c)")
