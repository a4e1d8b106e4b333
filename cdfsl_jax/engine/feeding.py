"""Supplies batches of episodes to the executor: as images, or as features from the cache."""

from collections.abc import Generator, Sequence
from contextlib import closing

from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import Episode, EpisodeImages, load_images, sample_episode
from cdfsl_jax.engine.encoder import Encoder
from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.engine.feature_cache import MAX_BYTES_AN_IMAGE, FeatureCache, bytes_an_image
from cdfsl_jax.engine.layout import Layout
from cdfsl_jax.engine.prefetch import prefetch_batches
from cdfsl_jax.methods.method import Method

Batch = list[tuple[Episode, EpisodeImages]]


class Feeder:
    def __init__(self, experiment: Experiment, dataset: Dataset, method: Method, layout: Layout, image_size: int):
        self._experiment, self._dataset = experiment, dataset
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

    @property
    def bytes_an_image(self) -> int | None:
        """Of the cached features."""
        return self._cache.bytes_an_image if self._cache else None

    def batches(self, numbers: Sequence[int], size: int) -> Generator[Batch, None, None]:
        if not self._cache:
            with closing(prefetch_batches(self._load, numbers, size)) as batches:
                yield from batches
            return
        for first in range(0, len(numbers), size):
            episodes = [self._sample(number) for number in numbers[first : first + size]]
            parts = iter(self._cache.features([part.tolist() for e in episodes for part in (e.support, e.query)]))
            yield [(episode, EpisodeImages(next(parts), episode.support_labels, next(parts))) for episode in episodes]

    def _sample(self, number: int) -> Episode:
        return sample_episode(self._dataset, self._experiment.episodes, self._experiment.seed, number)

    def _load(self, number: int) -> tuple[Episode, EpisodeImages]:
        episode, view, seed = self._sample(number), self._experiment.data.view, self._experiment.seed
        return episode, load_images(
            self._dataset, episode, view=view, side=self._sides, augment=self._augment, seed=seed
        )
