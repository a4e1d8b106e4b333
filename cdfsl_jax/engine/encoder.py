"""Runs a method's `encode` on images, apart from any episode."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cdfsl_jax.digests import digest
from cdfsl_jax.engine.layout import Layout
from cdfsl_jax.engine.programs import UNKEPT, Traces
from cdfsl_jax.engine.stacking import stack_filled
from cdfsl_jax.methods.method import Method

_AXIS = "images"


class Encoder:
    """Works in batches of one size, a microbatch for each device, so that it compiles once."""

    def __init__(self, method: Method, layout: Layout, sides: int | tuple[int, ...], traces: Traces = UNKEPT) -> None:
        self.batch_size, self._traces = len(layout.devices) * layout.microbatch, traces
        mesh = Mesh(np.array(layout.devices), (_AXIS,))
        self._spread = NamedSharding(mesh, PartitionSpec(_AXIS))
        self._frozen = jax.device_put(method.frozen, NamedSharding(mesh, PartitionSpec()))
        specs: dict[str, Any] = {"in_specs": (PartitionSpec(), self._spread.spec), "out_specs": self._spread.spec}
        self._encode = jax.jit(
            jax.shard_map(traces.function("encode", method.encode), mesh=mesh, check_vma=False, **specs)
        )
        self._method, self._sides = method, sides

    @cached_property
    def shapes(self) -> Any:
        """Of one image's features."""
        batch = jax.eval_shape(self._encode, self._frozen, self._images(self.batch_size))
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), batch)

    def fingerprint(self) -> str:
        """Covers the program and every array that it reads, so preprocessing, options and precision are all in it."""

        def compute() -> str:
            traced = jax.jit(self._method.encode).trace(
                jax.eval_shape(lambda x: x, self._method.frozen), self._images(1)
            )
            arrays = digest([self._frozen, traced.jaxpr.consts])
            return hashlib.sha256(f"{traced.lower().as_text()} {arrays}".encode()).hexdigest()

        return self._traces.value("fingerprint", compute)

    def padded(self, views: Sequence[Any], size: int = 0) -> Any:
        """Images, each without a batch axis, to a batch of features: a full one, or one of that size."""
        images = stack_filled(list(views), size or self.batch_size)
        return self._encode(self._frozen, jax.device_put(images, self._spread))

    def _images(self, count: int) -> Any:
        return jax.tree.map(lambda side: jax.ShapeDtypeStruct((count, side, side, 3), np.uint8), self._sides)

    def __call__(self, views: Sequence[Any]) -> list[Any]:
        """The features of each of those images, on the host."""
        features = jax.device_get(self.padded(views))
        return [jax.tree.map(itemgetter(i), features) for i in range(len(views))]
