"""Tip-Adapter, without training (Zhang et al., ECCV 2022).

A query's logit for a class is the zero-shot one, plus `alpha * exp(-beta * (1 - cosine))` for each of its examples.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from cdfsl_jax import InputError, Method, Setting, Task, cosines, on_embeddings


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
        def fit(task: Task) -> dict[str, jax.Array]:
            return {"support": task.support, "labels": task.labels, "classes": task.classes}

        def classify(fitted: dict[str, jax.Array], queries: jax.Array) -> jax.Array:
            votes = jnp.exp(-self.beta * (1 - cosines(queries, fitted["support"])))
            members = jax.nn.one_hot(fitted["labels"], setting.way)
            return scale * cosines(queries, fitted["classes"]) + self.alpha * votes @ members

        scale = setting.backbone.text.logit_scale() if setting.backbone.text else 0  # Then the prompt is refused.
        return on_embeddings(setting, fit, classify, prompt=self.prompt)
