"""Token Importance Recalibration (Yi, Zou, Li and Li, CVPR 2026, arXiv 2605.25799).

A patch that is among the best matches of every class's text tells the classes apart no better than the background,
yet fine-tuning makes such patches into attention sinks. TIR counts the classes that rank a patch highly, its Sum,
and scales the patch's token by a weight that falls with that count.
"""

import math
from dataclasses import dataclass
from typing import Any

import einops
import jax
import jax.numpy as jnp

from cdfsl_jax.errors import require
from cdfsl_jax.methods.blocks import block_ranges, choose_blocks
from cdfsl_jax.methods.sink import ClassTexts, Sink
from cdfsl_jax.models.attention import AttentionFn, Sublayer
from cdfsl_jax.models.similarity import cosines
from cdfsl_jax.models.vit import VisionTransformer


@dataclass(frozen=True)
class TirConfig:
    blocks: str = "8,10"
    """The vision blocks on entry to which tokens are weighted."""
    top_ratio: float = 0.3
    """The share of an image's patches that each class marks."""

    def __post_init__(self) -> None:
        block_ranges("method.tir.blocks", self.blocks)
        require(0 <= self.top_ratio <= 1, "method.tir.top_ratio must be from 0 to 1.")


def sum_scores(similarities: jax.Array, top_ratio: float) -> jax.Array:
    """[b, p, n] to [b, p]: the number of classes that have a patch among their `floor(top_ratio * p)` best.

    Each class marks exactly that many, the lowest index first on a tie.
    """
    marks = math.floor(top_ratio * similarities.shape[1] + 1e-9)  # 0.29 * 100 is 28.999... in floating point.
    order = jnp.argsort(-einops.rearrange(similarities, "b p n -> b n p"), stable=True)
    return einops.reduce((jnp.argsort(order) < marks).astype(jnp.int32), "b n p -> b p", "sum")


def weight_by_sum(way: int) -> list[float]:
    """The weights for Sum = 0 to `way`: the paper's line for five classes, and its simple rule for any other number."""
    if way == 5:
        return [1.0] + [1 - 0.5 * (total - 3) for total in range(1, 6)]
    return [1.0, 2.0] + [1.0] * (way - 2) + [0.0]


def tir(config: TirConfig, vision: VisionTransformer, way: int) -> Sink:
    """The carry holds the Sum scores [blocks, b, p] of the chosen blocks."""
    blocks = choose_blocks("method.tir.blocks", config.blocks, vision.spec.depth)
    patches = slice(vision.first_patch, vision.first_patch + vision.patches)

    def prepare(weights: Any, texts: ClassTexts, tokens: jax.Array) -> tuple[AttentionFn, jax.Array]:
        scoring_text = jax.lax.stop_gradient(texts.penultimate if vision.pooling == "class_token" else texts.final)

        def score(tokens: jax.Array) -> jax.Array:
            projected: Any = vision.apply(weights, tokens[:, patches], method="project_tokens")
            return sum_scores(cosines(projected, scoring_text), config.top_ratio)

        def attention(tokens: jax.Array, index: jax.Array, carry: Any, default: Sublayer) -> tuple[jax.Array, Any]:
            is_here = jnp.array(blocks) == index
            # Other blocks get Sum = 0, whose weight is 1.
            sums = jax.lax.cond(is_here.any(), score, lambda _: jnp.zeros_like(carry[0]), jax.lax.stop_gradient(tokens))
            factors = jnp.ones(tokens.shape[:2]).at[:, patches].set(jnp.array(weight_by_sum(way))[sums])
            return default(tokens * factors[..., None]), jnp.where(is_here[:, None, None], sums, carry)

        return attention, jnp.zeros((len(blocks), len(tokens), vision.patches), jnp.int32)

    return Sink(blocks[0], prepare)
