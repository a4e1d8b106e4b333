"""Supplies batches of episodes to the executor: as images, or as features from the cache."""

import itertools
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np

from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import Episode, EpisodeImages, load_images, sample_episode
from cdfsl_jax.engine.encoder import Encoder
from cdfsl_jax.engine.executor import Layout
from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.engine.feature_cache import MAX_BYTES_AN_IMAGE, FeatureCache, bytes_an_image
from cdfsl_jax.engine.prefetch import prefetch_batches
from cdfsl_jax.methods.method import Method

Batch = list[tuple[Episode, EpisodeImages]]


class Feeder:
    def __init__(self, experiment: Experiment, dataset: Dataset, method: Method, layout: Layout, image_size: int):
        self._experiment, self._dataset, self._batch_size = experiment, dataset, layout.batch_size
        self._sides, self._augment = method.image_sizes or image_size, method.augment
        self._cache = None
        if method.cache and experiment.execution.cache and not method.augment:
            encoder = Encoder(method, layout, self._sides)
            if bytes_an_image(encoder) <= MAX_BYTES_AN_IMAGE:
                self._cache = FeatureCache(encoder, dataset, experiment.data.view, self._sides)

    @property
    def encodes(self) -> bool:
        """Whether the batches have been through the method's `encode` already."""
        return self._cache is not None

    def batches(self, numbers: Sequence[int]) -> Generator[Batch, None, None]:
        if not self._cache:
            with closing(prefetch_batches(self._load, numbers, self._batch_size)) as batches:
                yield from batches
            return
        for first in range(0, len(numbers), self._batch_size):
            episodes = [self._sample(number) for number in numbers[first : first + self._batch_size]]
            features = self._cache.features(itertools.chain(*(e.support.tolist() + e.query.tolist() for e in episodes)))
            yield [
                (e, EpisodeImages(_stack(features, e.support), e.support_labels, _stack(features, e.query)))
                for e in episodes
            ]

    def _sample(self, number: int) -> Episode:
        return sample_episode(self._dataset, self._experiment.episodes, self._experiment.seed, number)

    def _load(self, number: int) -> tuple[Episode, EpisodeImages]:
        episode, view, seed = self._sample(number), self._experiment.data.view, self._experiment.seed
        return episode, load_images(
            self._dataset, episode, view=view, side=self._sides, augment=self._augment, seed=seed
        )


def _stack(features: dict[int, Any], indices: np.ndarray) -> Any:
    return jax.tree.map(lambda *rows: np.stack(rows), *(features[index] for index in indices.tolist()))
