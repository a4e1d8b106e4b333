"""Runs a method's `encode` on images, apart from any episode."""

import hashlib
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cdfsl_jax.digests import digest
from cdfsl_jax.engine.layout import Layout
from cdfsl_jax.engine.stacking import stack_filled
from cdfsl_jax.methods.method import Method

_AXIS = "images"


class Encoder:
    """Works in batches of one size, a microbatch for each device, so that it compiles once."""

    def __init__(self, method: Method, layout: Layout, sides: int | tuple[int, ...]) -> None:
        self.batch_size = len(layout.devices) * layout.microbatch
        mesh = Mesh(np.array(layout.devices), (_AXIS,))
        self._spread = NamedSharding(mesh, PartitionSpec(_AXIS))
        self._frozen = jax.device_put(method.frozen, NamedSharding(mesh, PartitionSpec()))
        self._encode = jax.jit(method.encode)
        one_image = jax.tree.map(lambda side: jax.ShapeDtypeStruct((1, side, side, 3), np.uint8), sides)
        self._traced = self._encode.trace(jax.eval_shape(lambda frozen: frozen, method.frozen), one_image)

    @property
    def shapes(self) -> Any:
        """Of one image's features."""
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), self._traced.out_info)

    def fingerprint(self) -> str:
        """Covers the program and every array that it reads, so preprocessing, options and precision are all in it."""
        arrays = digest([self._frozen, self._traced.jaxpr.consts])
        return hashlib.sha256(f"{self._traced.lower().as_text()} {arrays}".encode()).hexdigest()

    def padded(self, views: Sequence[Any]) -> Any:
        """Up to `batch_size` images, each without a batch axis, to a full batch of features."""
        return self._encode(self._frozen, jax.device_put(stack_filled(list(views), self.batch_size), self._spread))

    def __call__(self, views: Sequence[Any]) -> list[Any]:
        """The features of each of those images, on the host."""
        features = jax.device_get(self.padded(views))
        return [jax.tree.map(itemgetter(i), features) for i in range(len(views))]
