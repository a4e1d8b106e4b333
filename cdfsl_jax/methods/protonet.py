"""Nearest prototype on frozen features (Snell et al., NeurIPS 2017)."""

import math
from dataclasses import dataclass
from typing import Any

import jax

from cdfsl_jax.errors import require
from cdfsl_jax.methods.method import Method, Setting, Task
from cdfsl_jax.models.protonet import prototype_logits


@dataclass(frozen=True)
class ProtoNet:
    """Logits are `-logit_scale * |query - class mean|^2`, on unit vectors if `normalize` is set."""

    normalize: bool = True
    logit_scale: float = 10.0
    augment: bool = False

    def __post_init__(self) -> None:
        require(0 < self.logit_scale < math.inf, "method.logit_scale must be above 0.")

    def build(self, setting: Setting) -> Method:
        def predict(frozen: Any, state: None, task: Task, queries: jax.Array) -> jax.Array:
            return prototype_logits(
                task.support, task.labels, queries, setting.way, normalize=self.normalize, scale=self.logit_scale
            )

        backbone = setting.backbone
        return Method(
            encode=backbone.features, predict=predict, frozen=backbone.load_weights(), augment=self.augment, cache=True
        )
