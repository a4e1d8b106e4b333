"""Runs a method on a data set that holds embeddings, with a stand-in for the model."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import flax.struct
import jax
import numpy as np

from cdfsl_jax.adaptation.recipe import Recipe, Setting
from cdfsl_jax.core.errors import InputError, require
from cdfsl_jax.core.method import Method
from cdfsl_jax.models.backbone import Backbone

_NEEDS_PIXELS = (
    "This method needs pixels, and data.name=features has only embeddings. "
    "Use the images themselves, or a method on embeddings, such as configs/baselines.py:simpleshot."
)


@flax.struct.dataclass
class _Embedded:
    """Takes the place of images. It is no array, so any use but `Backbone.features` fails."""

    vectors: jax.Array


class StandIn(Backbone):
    def __init__(self) -> None:
        super().__init__("the file of features", SimpleNamespace(image_size=0), dict, (), (), None, str)

    def features(self, weights: Any, images: Any) -> jax.Array:
        return images.vectors


def build_on_stand_in(recipe: Recipe, setting: Setting) -> Method:
    try:
        return recipe.build(setting)
    except InputError as error:
        raise InputError(f"data.name=features has only embeddings: no pixels, model or text tower. {error}") from error


class EmbeddedFeatures:
    """What `encode` makes of all the embeddings, served as a `FeatureCache` serves it."""

    def __init__(self, method: Method, vectors: np.ndarray) -> None:
        images = (_Embedded(vectors),) * len(method.image_sizes) or _Embedded(vectors)  # type: ignore[arg-type]
        try:
            self._encoded = jax.device_get(jax.jit(method.encode)(method.frozen, images))
        except (TypeError, AttributeError) as error:
            raise InputError(_NEEDS_PIXELS) from error
        parts = jax.tree.leaves(self._encoded, lambda part: isinstance(part, _Embedded))
        require(not (method.augment or any(isinstance(part, _Embedded) for part in parts)), _NEEDS_PIXELS)
        self.shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), self._encoded)
        self.bytes_an_image = sum(leaf[0].nbytes for leaf in jax.tree.leaves(self._encoded))

    def features(self, groups: Sequence[Sequence[int]]) -> list[Any]:
        return [jax.tree.map(lambda leaf, rows=rows: leaf[rows], self._encoded) for rows in groups]
