"""Keeps what a method's `encode` computes for each image, and the relations between those images, for many episodes."""

import functools
import hashlib
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cdfsl_jax.core import cache
from cdfsl_jax.core.method import Pairwise, Relations
from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import Episode, EpisodeImages
from cdfsl_jax.data.views import views_of
from cdfsl_jax.engine.batches import Rows, progress_bar, stack_filled
from cdfsl_jax.engine.embedded import EmbeddedFeatures
from cdfsl_jax.engine.encoder import Encoder

_MEMORY_BYTES = 1_000_000_000
# With the fast recipe's features, the table then takes 0.7 GB.
_MAX_IMAGES = 5000
_BLOCK = 512


class FeatureStore:
    """One entry for each image, named after all that decides it. A changed image, model or option finds none."""

    def __init__(self, encoder: Encoder, view: str) -> None:
        self._folder = cache.cache_folder() / cache.FEATURES / f"{view}-{encoder.fingerprint()[:32]}"
        self._leaves, self._bytes = jax.tree.leaves(encoder.shapes), encoder.bytes_an_image

    def path(self, identity: bytes) -> Path:
        name = hashlib.sha256(identity).hexdigest()
        return self._folder / name[:2] / name[2:32]

    def read(self, path: Path) -> list[np.ndarray] | None:
        """The leaves of the features, each as a batch of one."""
        content = cache.read(path)
        if content is None or len(content) != self._bytes:
            return None
        leaves, offset = [], 0
        for leaf in self._leaves:
            leaves.append(np.frombuffer(content, leaf.dtype, math.prod(leaf.shape), offset).reshape(1, *leaf.shape))
            offset += leaves[-1].nbytes
        return leaves

    def write(self, path: Path, features: Any) -> list[np.ndarray]:
        """Takes one image's, and returns what `read` will."""
        leaves = [leaf[None] for leaf in jax.tree.leaves(features)]
        cache.write(path, [leaf.tobytes() for leaf in leaves])
        return leaves


class FeatureCache:
    """The features of a data set's images. The most recent stay in memory."""

    def __init__(self, encoder: Encoder, dataset: Dataset, view: str, sides: int | tuple[int, ...]) -> None:
        self._encoder, self._dataset, self._view, self._sides = encoder, dataset, view, sides
        self._store, self._structure = FeatureStore(encoder, view), jax.tree.structure(encoder.shapes)
        self.shapes, self.bytes_an_image = encoder.shapes, encoder.bytes_an_image
        self._recent: OrderedDict[int, Any] = OrderedDict()
        self._path = functools.cache(lambda index: self._store.path(dataset.identity(index)))

    def features(self, groups: Sequence[Sequence[int]]) -> list[Any]:
        """The features, as `Rows`, of each group of images: from memory, from disk or computed now."""
        indices = set().union(*groups)
        found: dict[int, Any] = {i: self._recent.get(i) or self._store.read(self._path(i)) for i in indices}
        missing = sorted(index for index, leaves in found.items() if leaves is None)

        def load(index: int) -> list[Any]:
            return views_of([self._dataset.load(index)], self._view, self._sides)

        with closing(self._encoder.each(load, missing)) as computed:
            for index, features in zip(missing, computed, strict=True):
                found[index] = self._store.write(self._path(index), features)
        for index, leaves in found.items():
            self._recent[index] = leaves
            self._recent.move_to_end(index)
        while len(self._recent) * self.bytes_an_image > _MEMORY_BYTES:
            self._recent.popitem(last=False)
        by_leaf = (zip(*map(found.get, group), strict=True) for group in groups)
        return [jax.tree.unflatten(self._structure, map(Rows, leaves)) for leaves in by_leaf]


def images_worth_a_table(episodes: Iterable[Episode], count: int, available: int) -> np.ndarray | None:
    """The images of `count` episodes, unless their pairs are too many to hold or more than the episodes have."""
    used: set[int] = set()
    for episode in episodes:
        used.update(episode.support.tolist(), episode.query.tolist())
        if len(used) > min(_MAX_IMAGES, count**0.5 * (len(episode.support) + len(episode.query))):
            return None
        if len(used) == available:
            break
    return np.array(sorted(used)) if count > 1 else None


class PairTable:
    def __init__(
        self,
        pairwise: Pairwise,
        class_inputs: Any,
        features: FeatureCache | EmbeddedFeatures,
        images: np.ndarray,
        show_progress: bool,
    ) -> None:
        self._images, size = images, min(_BLOCK, len(images))
        blocks = [slice(first, first + size) for first in range(0, len(images), size)]
        filled = np.resize(images, len(blocks) * size)  # Blocks of one size compile once.
        parts = []
        with progress_bar("Encoding images", len(blocks), 0, show_progress) as bar:
            for block in blocks:
                stacked = stack_filled(features.features([filled[block].tolist()]), 1)
                parts.append(jax.device_put(jax.tree.map(lambda leaf: leaf[0], stacked)))
                bar.update()
        relate = jax.jit(pairwise.relate)
        for row, rows in enumerate(blocks):
            for column, columns in enumerate(blocks[: row + 1]):
                pairs, classes = jax.device_get(relate(parts[row], parts[column], parts[0], class_inputs))
                if not row:
                    self._pairs = np.empty((len(filled), len(filled), pairs.shape[-1]), pairs.dtype)
                    self._classes = (
                        None if classes is None else np.empty((len(filled), classes.shape[1]), classes.dtype)
                    )
                self._pairs[rows, columns], self._pairs[columns, rows] = pairs, pairs.swapaxes(0, 1)
            if self._classes is not None:
                self._classes[rows] = classes

    def of(self, episode: Episode) -> EpisodeImages:
        """The relations among all of the episode's images take the place of its support set."""
        places = np.searchsorted(self._images, np.concatenate([episode.support, episode.query]))
        side, _, kinds = self._pairs.shape
        pairs = self._pairs.reshape(-1, kinds).take(side * places[:, None] + places, axis=0)
        classes = None if self._classes is None else self._classes[places[:, None], episode.classes]
        return EpisodeImages(Relations(pairs, classes), episode.support_labels, None)
