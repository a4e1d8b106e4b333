"""Comparisons of embeddings."""

import einops
import jax
import jax.numpy as jnp


def unit(vectors: jax.Array) -> jax.Array:
    """Scales the last axis to length 1. A zero vector stays zero, and has a finite gradient."""
    return vectors * jax.lax.rsqrt(jnp.maximum(jnp.sum(vectors**2, axis=-1, keepdims=True), 1e-24))


def cosines(embeddings: jax.Array, classes: jax.Array) -> jax.Array:
    return einops.einsum(unit(embeddings), unit(classes), "... e, n e -> ... n")
