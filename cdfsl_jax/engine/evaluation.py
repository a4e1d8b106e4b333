"""The episode loop: load, adapt, predict, record."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import numpy as np

from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import Episode, load_images, sample_episode
from cdfsl_jax.engine.episode_log import Record
from cdfsl_jax.engine.executor import EpisodeInput, Executor, Layout, Outcome
from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.engine.prefetch import THREADS, prefetch
from cdfsl_jax.engine.results import episode_record
from cdfsl_jax.errors import InputError
from cdfsl_jax.methods.method import Method


def evaluate(
    experiment: Experiment,
    dataset: Dataset,
    method: Method,
    layout: Layout,
    image_size: int,
    numbers: Sequence[int],
    on_step: Callable[[int], object],
) -> Iterator[list[Record]]:
    """Yields the records of each batch of episodes as it finishes."""

    def load(number: int) -> tuple[Episode, EpisodeInput]:
        seed, view = experiment.seed, experiment.data.view
        episode = sample_episode(dataset, experiment.episodes, seed, number)
        images = load_images(dataset, episode, view=view, side=image_size, augment=method.augment, seed=seed)
        return episode, EpisodeInput(number, episode.classes, images)

    executor = Executor(method, layout, experiment.seed)
    started = time.perf_counter()
    with closing(prefetch(load, numbers, max(layout.batch_size, THREADS))) as loaded:
        while batch := list(itertools.islice(loaded, layout.batch_size)):
            episodes, inputs = zip(*batch, strict=True)
            outcomes = executor.run(inputs, lambda: on_step(len(batch)))
            ended = time.perf_counter()
            seconds, started = (ended - started) / len(batch), ended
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
