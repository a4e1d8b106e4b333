"""Supplies batches of episodes to the executor: as images, or as features from the cache."""

from collections.abc import Generator, Sequence
from contextlib import closing

from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import Episode, EpisodeImages, load_images, sample_episode
from cdfsl_jax.engine.encoder import Encoder
from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.engine.feature_cache import MAX_BYTES_AN_IMAGE, FeatureCache, bytes_an_image
from cdfsl_jax.engine.layout import Layout
from cdfsl_jax.engine.pair_table import PairTable, images_worth_a_table
from cdfsl_jax.engine.prefetch import prefetch_batches
from cdfsl_jax.engine.programs import Traces
from cdfsl_jax.methods.method import Method

Batch = list[tuple[Episode, EpisodeImages]]


class Feeder:
    """`method` is the one that takes the batches: the given one, or its pairwise form."""

    def __init__(
        self, experiment: Experiment, dataset: Dataset, method: Method, layout: Layout, image_size: int, traces: Traces
    ) -> None:
        self._experiment, self._dataset, self.method, self.traces = experiment, dataset, method, traces
        self._sides, self._augment = method.image_sizes or image_size, method.augment
        self._cache: FeatureCache | None = None
        self._table: PairTable | None = None
        self.bytes_an_image: int | None = None
        """Of what stands for it in a batch, unless that is its pixels."""
        if method.cache and experiment.execution.cache and not method.augment:
            encoder = Encoder(method, layout, self._sides, traces)
            if bytes_an_image(encoder) <= MAX_BYTES_AN_IMAGE:
                self._cache = FeatureCache(encoder, dataset, experiment.data.view, self._sides)
                self.bytes_an_image = self._cache.bytes_an_image

    def tabulate(self, numbers: Sequence[int], show_progress: bool) -> None:
        """Changes to the method's pairwise form, if it has one and these episodes are many enough."""
        if not (self._cache and (pairwise := self.method.pairwise_form)):
            return
        images = images_worth_a_table(map(self._sample, numbers), len(numbers), len(self._dataset.ids))
        if images is not None:
            self._table = PairTable(pairwise, self.method.class_inputs, self._cache, images, show_progress)
            self.method = Method(lambda frozen, state, task, queries: pairwise.predict(task.support, task.labels))
            self.bytes_an_image = self._table.of(self._sample(numbers[0])).support.images[0].nbytes

    def batches(self, numbers: Sequence[int], size: int) -> Generator[Batch, None, None]:
        if not self._cache:
            with closing(prefetch_batches(self._load, numbers, size)) as batches:
                yield from batches
            return
        for first in range(0, len(numbers), size):
            episodes = [self._sample(number) for number in numbers[first : first + size]]
            if self._table:
                yield [(episode, self._table.of(episode)) for episode in episodes]
                continue
            parts = iter(self._cache.features([part.tolist() for e in episodes for part in (e.support, e.query)]))
            yield [(episode, EpisodeImages(next(parts), episode.support_labels, next(parts))) for episode in episodes]

    def _sample(self, number: int) -> Episode:
        return sample_episode(self._dataset, self._experiment.episodes, self._experiment.seed, number)

    def _load(self, number: int) -> tuple[Episode, EpisodeImages]:
        episode, view, seed = self._sample(number), self._experiment.data.view, self._experiment.seed
        return episode, load_images(
            self._dataset, episode, view=view, side=self._sides, augment=self._augment, seed=seed
        )
