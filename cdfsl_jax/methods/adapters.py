"""The options and optimisers of the adapters that fine-tuning can train. The defaults are those of TIR's authors."""

from dataclasses import dataclass

import optax

from cdfsl_jax.errors import require, require_non_negative
from cdfsl_jax.methods.blocks import block_ranges, choose_blocks
from cdfsl_jax.models.lora import Lora

MAX_RANK = 4096


@dataclass(frozen=True)
class LoraConfig:
    """LoRA on q, k and v (Hu et al., ICLR 2022), scaled by `alpha / sqrt(rank)` and trained with AdamW."""

    vision_blocks: str = "all"
    text_blocks: str = "all"
    rank: int = 16
    alpha: float = 8.0
    dropout: float = 0.25
    learning_rate: float = 2e-4
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        block_ranges("method.lora.vision_blocks", self.vision_blocks)
        block_ranges("method.lora.text_blocks", self.text_blocks)
        require(1 <= self.rank <= MAX_RANK, f"method.lora.rank must be from 1 to {MAX_RANK}.")
        require(0 <= self.dropout < 1, "method.lora.dropout must be at least 0 and below 1.")
        require_non_negative(self, "method.lora", "alpha", "learning_rate", "weight_decay")

    def for_tower(self, tower: str, depth: int) -> Lora:
        field = f"{tower}_blocks"
        blocks = choose_blocks(f"method.lora.{field}", getattr(self, field), depth)
        return Lora(blocks, self.rank, self.alpha, self.dropout)

    def optimizer(self) -> optax.GradientTransformation:
        return optax.adamw(self.learning_rate, weight_decay=self.weight_decay)


@dataclass(frozen=True)
class CoopConfig:
    """CoOp (Zhou et al., IJCV 2022): the prompt's words before the name, shared by all classes and trained with SGD."""

    learning_rate: float = 2e-3
    momentum: float = 0.9
    weight_decay: float = 5e-4

    def __post_init__(self) -> None:
        require_non_negative(self, "method.coop", "learning_rate", "momentum", "weight_decay")

    def optimizer(self) -> optax.GradientTransformation:
        return sgd(self.learning_rate, self.momentum, self.weight_decay)


def sgd(learning_rate: float, momentum: float, weight_decay: float) -> optax.GradientTransformation:
    """As PyTorch has it, with the decay added to the gradient."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(learning_rate, momentum))
