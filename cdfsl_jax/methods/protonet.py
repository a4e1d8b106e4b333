"""Nearest prototype on frozen features (Snell et al., NeurIPS 2017)."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from cdfsl_jax.errors import require
from cdfsl_jax.methods.method import Method, Setting, Task
from cdfsl_jax.methods.similarity import unit


@dataclass(frozen=True)
class ProtoNet:
    """Logits are `-logit_scale * |query - class mean|^2`, on unit vectors if `normalize` is set."""

    normalize: bool = True
    logit_scale: float = 10.0
    augment: bool = False

    def __post_init__(self) -> None:
        require(0 < self.logit_scale < math.inf, "method.logit_scale must be above 0.")

    def build(self, setting: Setting) -> Method:
        def encode(frozen: Any, images: jax.Array) -> jax.Array:
            features = setting.backbone.features(frozen, images)
            return unit(features) if self.normalize else features

        def init(frozen: Any, task: Task, key: jax.Array) -> jax.Array:
            members = jax.nn.one_hot(task.labels, setting.way, axis=0)
            return members @ task.support / members.sum(axis=1, keepdims=True)

        def predict(frozen: Any, prototypes: jax.Array, task: Task, queries: jax.Array) -> jax.Array:
            return -self.logit_scale * jnp.sum((queries[:, None] - prototypes) ** 2, axis=-1)

        weights = setting.backbone.load_weights()
        return Method(encode=encode, init=init, predict=predict, frozen=weights, augment=self.augment)
