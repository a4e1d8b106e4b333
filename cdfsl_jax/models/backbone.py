"""The record that methods receive in place of a particular model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cdfsl_jax.models.text import TextTransformer
from cdfsl_jax.models.vit import VisionTransformer


class Tokenized(NamedTuple):
    ids: np.ndarray
    """[n, t]. A causal tower's prompts are only as long as the longest of them."""
    ends: np.ndarray
    """[n], the position at which each prompt is read."""
    added: np.ndarray
    """[n, t], true for start, end and padding tokens."""


@dataclass(frozen=True)
class TextEncoder:
    module: TextTransformer
    load_weights: Callable[[], Any]
    tokenize: Callable[[Sequence[str]], Tokenized]
    look_up: Callable[[np.ndarray], np.ndarray]
    """Token ids to word vectors, on the host."""
    logit_scale: Callable[[], float]
    """The factor on cosines that the model was pretrained with."""


@dataclass(frozen=True)
class Backbone:
    """Modules, preprocessing and the means to load weights.

    Nothing large is downloaded or read until a function here is called, so a method can refuse a backbone cheaply.
    """

    name: str
    module: VisionTransformer
    load_weights: Callable[[], Any]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    text: TextEncoder | None
    fingerprint: Callable[[], str]
    """Identifies the exact weights."""

    @property
    def image_size(self) -> int:
        return self.module.image_size

    def normalize(self, images: jax.Array) -> jax.Array:
        """uint8 images [..., height, width, 3] to the module's input."""
        return (images.astype(jnp.float32) / 255 - jnp.array(self.mean)) / jnp.array(self.std)

    def features(self, weights: Any, images: jax.Array) -> Any:
        """uint8 images [b, height, width, 3] to the pretrained embeddings [b, e]."""
        return self.module.apply({"params": weights}, self.normalize(images))
