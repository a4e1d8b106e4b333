"""Distances between images: an embedding, the nearest examples, and how novel an image is."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_WIDTH = 4096


class Space:
    """Joins the vectors that describe an image, so that each varies as much among the images that it was made from."""

    def __init__(self, vectors: Any) -> None:
        self._centres = [leaf.mean(axis=0) for leaf in jax.tree.leaves(vectors)]
        spreads = [np.sqrt(leaf.var(axis=0).sum() * len(self._centres)) for leaf in jax.tree.leaves(vectors)]
        scales = [np.full(len(centre), 1 / (one or 1)) for centre, one in zip(self._centres, spreads, strict=True)]
        self._scales = np.concatenate(scales).astype(np.float32)
        if len(self._scales) > _WIDTH:  # Folding with random signs nearly keeps distances.
            self._scales *= np.random.RandomState(0).choice([-1, 1], len(self._scales))

    def __call__(self, vectors: Any) -> np.ndarray:
        """Of one image, or of a batch."""
        centred = [leaf - centre for leaf, centre in zip(jax.tree.leaves(vectors), self._centres, strict=True)]
        first, *folds = np.split(
            np.concatenate(centred, -1) * self._scales, range(_WIDTH, len(self._scales), _WIDTH), -1
        )
        for fold in folds:
            first[..., : fold.shape[-1]] += fold
        return first.astype(np.float32)


def squared_distances(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    lengths = np.einsum("ne,ne->n", rows, rows)[:, None] + np.einsum("ne,ne->n", columns, columns)
    return np.maximum(lengths - 2 * rows @ columns.T, 0)


class Neighbours:
    def __init__(self, vectors: Any, labels: np.ndarray) -> None:
        self.space, self._labels, self._counts = Space(vectors), labels, np.bincount(labels)
        self.embeddings = self.space(vectors)
        self._means = np.stack([self.embeddings[labels == label].mean(axis=0) for label in range(len(self._counts))])

    def nearest(self, vectors: Any, labels: Sequence[int], itself: int = -1, count: int = 2) -> list[int]:
        """The rows of the nearest examples of each of these classes."""
        order = np.argsort(squared_distances(self.space(vectors)[None], self.embeddings)[0])
        order = order[order != itself]
        return [row for label in labels for row in order[self._labels[order] == label][:count].tolist()]

    def novelty(self, vectors: Any) -> float:
        embedding = self.space(vectors)[None]
        return float(_novelty(squared_distances(embedding, self._means), self._counts, np.sum(embedding**2))[0])

    def threshold(self, share: float) -> float:
        """The novelty that this share of the examples exceeds, when each is left out of its class."""
        count, is_own = len(self._labels), self._labels[:, None] == np.arange(len(self._counts))
        others = np.maximum(self._counts - is_own, 1)
        to_means = squared_distances(self.embeddings, self._means) * (self._counts / others) ** 2
        is_alone = self._counts[self._labels] == 1
        to_means[is_own & is_alone[:, None]] = np.inf
        scores = _novelty(to_means, others, np.sum(self.embeddings**2, axis=1) * (count / (count - 1)) ** 2)
        return float(np.quantile(scores if is_alone.all() else scores[~is_alone], 1 - share, method="weibull"))


def _novelty(to_means: np.ndarray, counts: np.ndarray, to_centre: np.ndarray) -> np.ndarray:
    """From squared distances. A mean of few examples is itself noisy, and an unusual class lies far from the centre."""
    return np.min(to_means / (1 + 1 / counts), axis=1) / np.sqrt(np.maximum(to_centre, 0.01))
