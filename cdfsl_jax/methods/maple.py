"""MaPLe (Khattak et al., CVPR 2023): prompts in the first blocks of both towers, the visual ones made from text."""

from dataclasses import dataclass
from typing import Any

import einops
import jax
import jax.numpy as jnp
import optax

from cdfsl_jax.errors import require, require_non_negative
from cdfsl_jax.methods.adapters import sgd
from cdfsl_jax.models.attention import AttentionFn, Sublayer


@dataclass(frozen=True)
class MapleConfig:
    length: int = 2
    """Prompt tokens in each block. 0 is the pretrained model."""
    depth: int = 9
    """How many blocks, from block 0 on, get prompts of their own."""
    learning_rate: float = 3.5e-3
    momentum: float = 0.9
    weight_decay: float = 5e-4

    def __post_init__(self) -> None:
        require(self.depth >= 1, "method.maple.depth must be 1 or more.")
        require_non_negative(self, "method.maple", "length", "learning_rate", "momentum", "weight_decay")

    def check_fits(self, blocks: int) -> None:
        require(self.depth <= blocks, f"method.maple.depth is {self.depth}, but a tower has {blocks} blocks. Lower it.")

    def slots(self, context: slice) -> slice:
        """The first of the prompt's tokens before the class name."""
        room = context.stop - context.start
        require(
            self.length <= room,
            f"method.maple.length is {self.length}, but method.prompt has {room} tokens before the name. Lower it.",
        )
        return slice(context.start, context.start + self.length)

    def init(self, words: jax.Array, vision_width: int, key: jax.Array) -> dict[str, jax.Array]:
        """Depth 0 starts from `words` [k, d]. The maps to the visual prompts start as PyTorch's linear layers do."""
        prompt_key, kernel_key, bias_key = jax.random.split(key, 3)
        width = words.shape[1]
        bounds: dict[str, Any] = {"minval": -(width**-0.5), "maxval": width**-0.5}
        deeper = 0.02 * jax.random.normal(prompt_key, (self.depth - 1, *words.shape))
        return {
            "text": jnp.concatenate([words[None], deeper]),
            "kernel": jax.random.uniform(kernel_key, (self.depth, width, vision_width), **bounds),
            "bias": jax.random.uniform(bias_key, (self.depth, 1, vision_width), **bounds),
        }

    def optimizer(self) -> optax.GradientTransformation:
        return sgd(self.learning_rate, self.momentum, self.weight_decay)


def visual_prompts(maple: dict[str, jax.Array]) -> jax.Array:
    """[depth, k, d]."""
    return einops.einsum(maple["text"], maple["kernel"], "l k text, l text d -> l k d") + maple["bias"]


def with_deep_prompts(attention: AttentionFn, prompts: jax.Array, slots: slice) -> AttentionFn:
    """Overwrites the slots on entry to blocks 1 to `len(prompts) - 1`. Those of block 0 come in with the tokens."""

    def prompted(tokens: jax.Array, index: jax.Array, carry: Any, default: Sublayer) -> tuple[jax.Array, Any]:
        own = prompts[jnp.minimum(index, len(prompts) - 1)]
        filled = jnp.where((index > 0) & (index < len(prompts)), own, tokens[:, slots])
        return attention(tokens.at[:, slots].set(filled), index, carry, default)

    return prompted
