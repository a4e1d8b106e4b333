"""Scaled dot-product attention, and the function through which a method may change a block's attention."""

from collections.abc import Callable
from typing import Any, Protocol

import einops
import jax
import jax.numpy as jnp

Sublayer = Callable[[jax.Array], jax.Array]


class AttentionFn(Protocol):
    """Stands in for the residual attention sublayer of every block that runs.

    Args:
        tokens: the residual stream [b, t, d] on entry to the block.
        index: the block's number from 0. It is traced, because blocks run in a scan: branch with `jax.lax.cond`.
        carry: any pytree of fixed shapes, handed from block to block and returned by the tower.
        default: the block's own sublayer, `x + attention(layer_norm(x))`, with its adapters.

    Returns:
        The new residual stream and the new carry.
    """

    def __call__(self, tokens: jax.Array, index: jax.Array, carry: Any, default: Sublayer) -> tuple[jax.Array, Any]: ...


def plain_attention(tokens: jax.Array, index: jax.Array, carry: Any, default: Sublayer) -> tuple[jax.Array, Any]:
    return default(tokens), carry


def attend(query: jax.Array, key: jax.Array, value: jax.Array, heads: int, causal: bool = False) -> jax.Array:
    """Multi-head attention on [b, t, d] arrays, with the softmax in float32."""
    query, key, value = (einops.rearrange(x, "b t (h c) -> b h t c", h=heads) for x in (query, key, value))
    logits = jnp.einsum("bhtc,bhsc->bhts", query * query.shape[-1] ** -0.5, key, preferred_element_type=jnp.float32)
    if causal:
        logits = jnp.where(jnp.tri(logits.shape[-1], dtype=bool), logits, -jnp.inf)
    mixed = jnp.einsum("bhts,bhsc->bhtc", jax.nn.softmax(logits).astype(value.dtype), value)
    return einops.rearrange(mixed, "b h t c -> b t (h c)")
