"""For a method that needs only the relations between images: computes them once, for all the episodes of a run."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from cdfsl_jax.data.episodes import Episode, EpisodeImages
from cdfsl_jax.engine.feature_cache import FeatureCache
from cdfsl_jax.engine.progress import progress_bar
from cdfsl_jax.engine.stacking import stack_filled
from cdfsl_jax.methods.method import Pairwise, Relations

# With the fast recipe's features, the table then takes 0.7 GB.
_MAX_IMAGES = 5000
_BLOCK = 512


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
        self, pairwise: Pairwise, class_inputs: Any, features: FeatureCache, images: np.ndarray, show_progress: bool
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
