"""The record that methods receive in place of a particular model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cdfsl_jax.errors import InputError
from cdfsl_jax.models.resnet import ResNet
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
    module: VisionTransformer | ResNet
    load_weights: Callable[[], Any]
    """Returns the module's Flax variables: `params`, and `batch_stats` for a ResNet."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    text: TextEncoder | None
    fingerprint: Callable[[], str]
    """Identifies the exact weights."""
    pinned_name: str = ""
    """For a model from the hub, `name@revision`, which will always give these weights."""

    @property
    def image_size(self) -> int:
        return self.module.image_size

    @property
    def vit(self) -> VisionTransformer:
        """The module, for what works on tokens."""
        if isinstance(self.module, ResNet):
            raise InputError(f"{self.name} is a ResNet, but this needs a vision transformer. Choose another model.")
        return self.module

    def normalize(self, images: jax.Array) -> jax.Array:
        """uint8 images [..., height, width, 3] to the module's input."""
        return (images.astype(jnp.float32) / 255 - jnp.array(self.mean)) / jnp.array(self.std)

    def tokens(self, weights: Any, images: jax.Array, block: int) -> jax.Array:
        """uint8 images to a ViT's tokens [b, t, d] on entry to that block."""
        vit = self.vit.bind(weights)
        tokens = vit.embed(self.normalize(images))
        return vit.run_blocks(tokens, stop=block).tokens if block else tokens

    def features(self, weights: Any, images: jax.Array) -> Any:
        """uint8 images [b, height, width, 3] to the pretrained embeddings [b, e]."""
        return self.module.apply(weights, self.normalize(images))
