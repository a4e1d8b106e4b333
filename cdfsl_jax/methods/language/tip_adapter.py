"""Tip-Adapter, without training (Zhang et al., ECCV 2022).

A query's logit for a class is the zero-shot one, plus `alpha * exp(-beta * (1 - cosine))` for each of its examples.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from cdfsl_jax import InputError, Method, Predictor, Setting, Task, cosines, embed_classes


@dataclass(frozen=True)
class TipAdapter:
    """Adds votes of the support images to the zero-shot logits, which have the scale of the model's pretraining."""

    alpha: float = 1.0
    """The weight of the votes."""
    beta: float = 5.5
    """How quickly a vote falls with the distance."""
    prompt: str = "a photo of a {name}."

    def __post_init__(self) -> None:
        if not all(0 <= value < float("inf") for value in (self.alpha, self.beta)):
            raise InputError("method.alpha and method.beta must be finite numbers, 0 or more.")

    def build(self, setting: Setting) -> Method:
        classes, text = embed_classes(setting, self.prompt), setting.backbone.text
        assert text  # embed_classes refuses a model that has none.
        scale = text.logit_scale()

        def predict(frozen: Any, state: None, task: Task, queries: jax.Array) -> jax.Array:
            votes = jnp.exp(-self.beta * (1 - cosines(queries, task.support)))
            members = jax.nn.one_hot(task.labels, setting.way)
            return scale * cosines(queries, task.classes) + self.alpha * votes @ members

        def needs(state: None, task: Task) -> dict[str, jax.Array]:
            return {"support": task.support, "labels": task.labels, "classes": task.classes}

        return Method(
            Predictor(predict, needs),
            encode=setting.backbone.features,
            frozen=setting.backbone.load_weights(),
            class_inputs=classes,
            cache=True,
        )
