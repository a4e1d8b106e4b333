"""The episode loop: load, adapt, predict, record."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import Episode
from cdfsl_jax.engine.episode_log import Record
from cdfsl_jax.engine.executor import EpisodeInput, Executor, Layout, Outcome
from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.engine.feeding import Feeder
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
    feeder = Feeder(experiment, dataset, method, layout, image_size)
    executor = Executor(method, layout, experiment.seed, feeder.encodes)
    started = time.perf_counter()
    with closing(feeder.batches(numbers)) as batches:
        for batch in batches:
            episodes = [episode for episode, _ in batch]
            inputs = [EpisodeInput(episode.number, episode.classes, images) for episode, images in batch]
            outcomes = executor.run(inputs, partial(on_step, len(batch)))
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
