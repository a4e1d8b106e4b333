"""The complete description of a pre-training."""

import math
from dataclasses import dataclass, field
from typing import Any

from cdfsl_jax.data.episodes import EpisodeConfig
from cdfsl_jax.data.sources import DataConfig
from cdfsl_jax.engine.experiment import check_seed, stored_settings
from cdfsl_jax.errors import require
from cdfsl_jax.models.loading import ModelConfig

MAX_MODELS = 100


@dataclass(frozen=True)
class TrainingConfig:
    models: int = 2
    """How many to train, each from its own random weights and on its own episodes."""
    episodes_per_step: int = 1
    """Their gradients are averaged, and they are spread over the devices."""
    learning_rate: float = 1e-3
    normalize: bool = False
    logit_scale: float = 1.0
    checkpoint_every: int = 100
    """In steps. Each checkpoint is validated."""
    validation_episodes: int = 100

    def __post_init__(self) -> None:
        require(1 <= self.models <= MAX_MODELS, f"training.models must be from 1 to {MAX_MODELS}.")
        for key in ("episodes_per_step", "learning_rate", "logit_scale", "checkpoint_every", "validation_episodes"):
            require(0 < getattr(self, key) < math.inf, f"training.{key} must be above 0.")


@dataclass(frozen=True)
class Pretraining:
    """The defaults are the conventions of the BSCD-FSL benchmark. `episodes.count` is for each model."""

    model: ModelConfig = field(default_factory=lambda: ModelConfig("resnet10"))
    data: DataConfig = field(default_factory=lambda: DataConfig("miniimagenet", view="crop"))
    episodes: EpisodeConfig = field(default_factory=lambda: EpisodeConfig(count=40_000))
    training: TrainingConfig = field(default_factory=TrainingConfig)
    seed: int = 0

    def __post_init__(self) -> None:
        check_seed(self.seed)
        count, each = self.episodes.count, self.training.episodes_per_step
        require(
            count % each == 0, f"episodes.count ({count}) must be a multiple of training.episodes_per_step ({each})."
        )

    @property
    def steps(self) -> int:
        return self.episodes.count // self.training.episodes_per_step

    def to_dict(self) -> dict[str, Any]:
        return stored_settings(self)
