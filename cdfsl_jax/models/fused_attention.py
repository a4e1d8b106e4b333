"""cuDNN's attention kernel, which never writes the attention matrix to memory."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np

from cdfsl_jax.core.errors import first_line
from cdfsl_jax.models.attention import attend

logger = logging.getLogger(__name__)


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def fused_attend(query: jax.Array, key: jax.Array, value: jax.Array, heads: int, implementation: str) -> jax.Array:
    """`attend` without a mask or an edit."""
    return _episodes_as_images(partial(_attend, heads, implementation))(query, key, value)


def _attend(heads: int, implementation: Any, *projections: jax.Array) -> jax.Array:
    """JAX refuses cuDNN's gradient at an odd length, so such sequences get one more token, which is masked."""
    images, tokens, _ = projections[0].shape
    lengths = jnp.full(images, tokens, jnp.int32) if tokens % 2 else None
    padded = (jnp.pad(x, [(0, 0), (0, tokens % 2), (0, 0)]) for x in projections)
    query, key, value = (einops.rearrange(x, "b t (h c) -> b t h c", h=heads) for x in padded)
    mixed = jax.nn.dot_product_attention(
        query, key, value, query_seq_lengths=lengths, key_value_seq_lengths=lengths, implementation=implementation
    )
    return einops.rearrange(mixed[:, :tokens], "b t h c -> b t (h c)")


def _gradient(heads: int, implementation: str, projections: Any, cotangent: jax.Array) -> Any:
    def pull_back(cotangent: jax.Array, *projections: jax.Array) -> Any:
        return jax.vjp(partial(_attend, heads, implementation), *projections)[1](cotangent)

    return _episodes_as_images(pull_back)(cotangent, *projections)


fused_attend.defvjp(lambda *arguments: (fused_attend(*arguments), arguments[:3]), _gradient)


def _episodes_as_images(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, joins the mapped axis with that of the images: cuDNN's own rule accepts only some layouts."""
    mappable = jax.custom_batching.custom_vmap(function)

    @mappable.def_vmap
    def rule(size: int, are_mapped: list[bool], *arrays: jax.Array) -> Any:
        whole = (
            x if mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, mapped in zip(arrays, are_mapped, strict=True)
        )
        output = mappable(*(jax.lax.collapse(x, 0, 2) for x in whole))
        return jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), output), jax.tree.map(lambda _: True, output)

    return mappable


@cache
def agrees_here(implementation: str, tokens: int, width: int, heads: int) -> bool:
    """Whether the kernel runs on this machine at these sizes, as the engine calls it, and gives `attend`'s gradient."""
    projections = np.random.default_rng(0).normal(size=(1, 2, 3, 2, tokens, width)).astype(jnp.bfloat16)

    def gradient(attention: Callable[..., jax.Array]) -> np.ndarray:
        of_episode = jax.grad(lambda qkv: jnp.sum(attention(*qkv, heads).astype(jnp.float32) ** 2))
        return np.asarray(jax.pmap(jax.vmap(of_episode), devices=jax.local_devices()[:1])(projections), np.float32)

    try:
        fused, plain = gradient(lambda *arguments: fused_attend(*arguments, implementation)), gradient(attend)
        if np.linalg.norm(fused - plain) <= 0.05 * np.linalg.norm(plain):
            return True
        reason = "its result differs"
    except Exception as error:  # JAX and XLA refuse a GPU, a cuDNN version or a size with many kinds of exception.
        reason = first_line(error)[:120]
    logger.info("Not using %s attention (%s).", implementation, reason)
    return False
