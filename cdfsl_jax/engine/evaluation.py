"""The episode loop: load, adapt, predict, record."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

import jax
import numpy as np

from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import Episode
from cdfsl_jax.data.views import AUGMENTED_VIEWS
from cdfsl_jax.engine.episode_log import Record
from cdfsl_jax.engine.executor import EpisodeInput, Executor, Outcome
from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.engine.feeding import Batch, Feeder
from cdfsl_jax.engine.layout import Layout, episodes_that_fit, frozen_episodes_that_fit, is_out_of_memory
from cdfsl_jax.engine.prefetch import one_ahead
from cdfsl_jax.engine.results import episode_record
from cdfsl_jax.errors import InputError, require
from cdfsl_jax.methods.method import Method

logger = logging.getLogger(__name__)


def evaluate(
    experiment: Experiment,
    dataset: Dataset,
    feeder: Feeder,
    layout: Layout,
    image_size: int,
    numbers: Sequence[int],
    on_step: Callable[[int], object],
) -> Iterator[list[Record]]:
    """Yields the records of each batch of episodes as it finishes. An automatic batch that does not fit is halved."""
    method, chosen = feeder.method, experiment.execution.episodes_per_device
    per_device = chosen or automatic_episodes(experiment, method, layout, image_size, feeder.bytes_an_image)
    done = 0
    while done < len(numbers):
        layout = layout.with_episodes(per_device, len(numbers) - done)
        try:
            executor = Executor(method, layout, experiment.seed, feeder.bytes_an_image is not None, feeder.traces)
            for records in _run_batches(executor, feeder, dataset, numbers[done:], on_step):
                done += len(records)
                yield records
        except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
            if not is_out_of_memory(error):
                raise
            per_device = layout.episodes_per_device // 2
            key, value = (
                ("episodes_per_device", layout.episodes_per_device) if per_device else ("microbatch", layout.microbatch)
            )
            require(
                per_device and not chosen,
                f"Out of memory. Set --config.execution.{key} below {value}. Finished episodes are kept.",
            )
            logger.info("Out of memory; going on with %d episodes a device.", per_device)


def automatic_episodes(
    experiment: Experiment, method: Method, layout: Layout, image_size: int, cached_bytes: int | None = None
) -> int:
    """How many episodes a device takes. `cached_bytes` is the size of an image's features, if they are cached."""
    episodes = experiment.episodes
    support, queries = (
        episodes.way * episodes.shot * (AUGMENTED_VIEWS if method.augment else 1),
        episodes.way * episodes.query,
    )
    if cached_bytes is not None and not method.steps:
        return frozen_episodes_that_fit(cached_bytes * (support + queries))
    # A transductive loss needs all the images at once. Prediction holds about a tenth of what training does.
    images = support + queries if method.transductive else min(max(support, queries // 10), layout.microbatch)
    return episodes_that_fit(layout.devices[0], images * max(method.image_sizes, default=image_size) ** 2)


def _run_batches(
    executor: Executor, feeder: Feeder, dataset: Dataset, numbers: Sequence[int], on_step: Callable[[int], object]
) -> Iterator[list[Record]]:
    def launch(batch: Batch) -> tuple[list[Episode], Callable[[], list[Outcome]]]:
        inputs = [EpisodeInput(episode.number, episode.classes, images) for episode, images in batch]
        return [episode for episode, _ in batch], executor.launch(inputs, partial(on_step, len(batch)))

    started = time.perf_counter()
    with closing(feeder.batches(numbers, executor.layout.batch_size)) as batches:
        # Without training, recording a batch takes as long as computing one, so the two overlap.
        for episodes, finish in map(launch, batches) if executor.trains else one_ahead(map(launch, batches)):
            outcomes = finish()
            ended = time.perf_counter()
            seconds, started = (ended - started) / len(episodes), ended
            faults = [_fault(episode, outcome) for episode, outcome in zip(episodes, outcomes, strict=True)]
            yield [
                episode_record(dataset, episode, outcome, seconds)
                for episode, outcome, fault in zip(episodes, outcomes, faults, strict=True)
                if not fault
            ]
            if fault := next(filter(None, faults), None):
                raise InputError(
                    f"{fault}, so it was not recorded. Finished episodes are kept. "
                    "Try a lower learning rate or logit scale, or model.dtype=float32, in a new work directory."
                )


def _fault(episode: Episode, outcome: Outcome) -> str | None:
    if bad_steps := np.flatnonzero(~np.isfinite(outcome.losses)).tolist():
        return f"The loss of episode {episode.number} is not finite at step {bad_steps[0]}"
    if not np.isfinite(outcome.probabilities).all():
        return f"The predictions of episode {episode.number} are not finite"
    return None
