"""Keeps what a method's `encode` computes for each image, on disk and in memory."""

import functools
import hashlib
import math
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cdfsl_jax import cache
from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.views import view_at
from cdfsl_jax.engine.encoder import Encoder
from cdfsl_jax.engine.prefetch import prefetch_batches
from cdfsl_jax.engine.stacking import Rows

MAX_BYTES_AN_IMAGE = 256_000
_MEMORY_BYTES = 1_000_000_000


def bytes_an_image(encoder: Encoder) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(encoder.shapes))


class FeatureCache:
    """One entry for each image, named after all that decides it. A changed image, model or option finds none."""

    def __init__(self, encoder: Encoder, dataset: Dataset, view: str, sides: int | tuple[int, ...]) -> None:
        self._encoder, self._dataset, self._view, self._sides = encoder, dataset, view, sides
        self._folder = cache.cache_folder() / cache.FEATURES / f"{view}-{encoder.fingerprint()[:32]}"
        self._leaves, self._structure = jax.tree.flatten(encoder.shapes)
        self.bytes_an_image = bytes_an_image(encoder)
        self._recent: OrderedDict[int, Any] = OrderedDict()
        self._path = functools.cache(self._path_of)

    def features(self, groups: Sequence[Sequence[int]]) -> list[Any]:
        """The features, as `Rows`, of each group of images: from memory, from disk or computed now."""
        indices = set().union(*groups)
        found: dict[int, Any] = {index: self._recent.get(index) or self._read(index) for index in indices}
        missing = sorted(index for index, leaves in found.items() if leaves is None)

        def load(index: int) -> tuple[int, Any]:
            return index, view_at(self._dataset.load(index), self._view, self._sides)

        with closing(prefetch_batches(load, missing, self._encoder.batch_size)) as batches:
            for batch in batches:
                encoded, views = zip(*batch, strict=True)
                for index, features in zip(encoded, self._encoder(views), strict=True):
                    found[index] = [leaf[None] for leaf in jax.tree.leaves(features)]
                    cache.write(self._path(index), [leaf.tobytes() for leaf in found[index]])
        for index, leaves in found.items():
            self._recent[index] = leaves
            self._recent.move_to_end(index)
        while len(self._recent) * self.bytes_an_image > _MEMORY_BYTES:
            self._recent.popitem(last=False)
        by_leaf = (zip(*map(found.get, group), strict=True) for group in groups)
        return [jax.tree.unflatten(self._structure, map(Rows, leaves)) for leaves in by_leaf]

    def _path_of(self, index: int) -> Path:
        name = hashlib.sha256(self._dataset.identity(index)).hexdigest()
        return self._folder / name[:2] / name[2:32]

    def _read(self, index: int) -> list[np.ndarray] | None:
        content = cache.read(self._path(index))
        if content is None or len(content) != self.bytes_an_image:
            return None
        leaves, offset = [], 0
        for leaf in self._leaves:
            leaves.append(np.frombuffer(content, leaf.dtype, math.prod(leaf.shape), offset).reshape(1, *leaf.shape))
            offset += leaves[-1].nbytes
        return leaves
