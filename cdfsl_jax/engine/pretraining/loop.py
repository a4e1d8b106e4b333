"""Trains each model in turn, from its latest checkpoint."""

import logging
import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from cdfsl_jax.data.episodes import MAX_EPISODES, load_images, load_source_images, sample_episode
from cdfsl_jax.engine.experiment import default_settings
from cdfsl_jax.engine.prefetch import prefetch_batches
from cdfsl_jax.engine.pretraining.classes import divide_classes
from cdfsl_jax.engine.pretraining.settings import Pretraining
from cdfsl_jax.engine.pretraining.store import CheckpointStore, claim
from cdfsl_jax.engine.pretraining.trainer import LabelledEpisode, Trainer, TrainingState
from cdfsl_jax.engine.progress import progress_bar
from cdfsl_jax.engine.results import mean_and_interval
from cdfsl_jax.engine.workdir import Shard
from cdfsl_jax.errors import require
from cdfsl_jax.models.backbone import Backbone
from cdfsl_jax.models.loading import starting_backbone, variable_shapes
from cdfsl_jax.models.pretrained import DEFAULT_WORKDIR, model_folder

logger = logging.getLogger(__name__)


def pretrain(
    settings: Pretraining,
    workdir: str | os.PathLike[str] | None = None,
    *,
    shard: Shard | None = None,
    progress: bool = True,
) -> dict[str, dict[str, Any]]:
    """Trains the models that are not finished yet. A shard takes every `count`-th model.

    Returns:
        For each model's folder, which works as `model.name`, its last validation: `accuracy`, `ci95` and `episodes`.

    Raises:
        InputError: for bad settings, data or checkpoints, or a loss that is not finite. Checkpoints are kept.
    """
    root, shard = Path(workdir or DEFAULT_WORKDIR).expanduser(), shard or Shard()
    require(root.is_dir() or not root.exists(), f"{root} is a file. Choose another --workdir.")
    job, results = _Job(settings, progress), {}
    with settings.model.precision():
        for index in range(shard.index, settings.training.models, shard.count):
            folder = model_folder(root, index)
            with claim(folder, job.describe(index), default_settings(settings)) as store:
                if store.latest_step < settings.steps:
                    job.train(index, store)
                results[str(folder)] = store.validation()
    return results


class _Job:
    """What the models of one pre-training share: the data and the compiled step."""

    def __init__(self, settings: Pretraining, show_progress: bool) -> None:
        self.settings, self.show_progress = settings, show_progress
        self.training_classes, self.validation_classes = divide_classes(settings.data, settings.episodes)
        for warning in self.training_classes.warnings:
            logger.warning("Warning: %s", warning)
        self.backbone = self.start_of(0)

    def start_of(self, index: int) -> Backbone:
        root = jax.random.key(self.settings.seed, impl="threefry2x32")
        return starting_backbone(self.settings.model, jax.random.fold_in(root, index))

    def describe(self, index: int) -> dict[str, Any]:
        inputs = {"data": self.training_classes.fingerprint(), "weights": self.backbone.fingerprint()}
        facts = {"index": index, "steps": self.settings.steps, "images": len(self.training_classes.ids)}
        return {**self.settings.to_dict(), **facts, "fingerprints": inputs}

    @cached_property
    def trainer(self) -> Trainer:
        trainer = Trainer(self.settings, self.backbone)
        if len(trainer.devices) < (available := jax.local_device_count()):
            logger.info("To use all %d devices, make training.episodes_per_step a multiple of that.", available)
        return trainer

    def train(self, index: int, store: CheckpointStore) -> None:
        from tensorboardX import SummaryWriter  # Takes half a second, which other commands should not wait for.

        settings, done = self.settings, store.latest_step
        state, each = self.first_state(index, store), settings.training.episodes_per_step
        # Each model has a stretch of episode numbers to itself.
        numbers = range(index * MAX_EPISODES + done * each, index * MAX_EPISODES + settings.episodes.count)
        with (
            # The purge hides what an interrupted command wrote after its last checkpoint.
            SummaryWriter(str(store.folder / "curves"), purge_step=done + 1, flush_secs=10) as curves,
            progress_bar(store.folder.name, settings.steps, done, self.show_progress) as bar,
        ):
            for step, episodes in enumerate(prefetch_batches(self.training_episode, numbers, each), done + 1):
                state, metrics = self.trainer.step(state, episodes)
                require(
                    math.isfinite(metrics["loss"]),
                    f"The loss of {store.folder} is not finite at step {step}. Its checkpoints are kept. "
                    "Try a lower training.learning_rate, or model.dtype=float32, in a new work directory.",
                )
                for name, value in metrics.items():
                    curves.add_scalar(f"training/{name}", float(value), step)
                if step % settings.training.checkpoint_every == 0 or step == settings.steps:
                    validation = self.validate(state)
                    curves.add_scalar("validation/accuracy", validation["accuracy"], step)
                    curves.flush()
                    store.save(step, state, validation)
                    bar.set_description_str(f"{store.folder.name}, validation {validation['accuracy']:.2f}%", False)
                bar.update()

    def first_state(self, index: int, store: CheckpointStore) -> TrainingState:
        if not store.latest_step:
            return self.trainer.place(self.trainer.initial_state(self.start_of(index).load_weights()))
        logger.info("Resuming %s from step %d.", store.folder, store.latest_step)
        shapes = jax.eval_shape(self.trainer.initial_state, variable_shapes(self.backbone.module))
        return self.trainer.place(store.restore(shapes))

    def validate(self, state: TrainingState) -> dict[str, Any]:
        """On the same episodes for every model and step."""
        numbers = range(self.settings.training.validation_episodes)
        batches = prefetch_batches(self.validation_episode, numbers, len(self.trainer.devices))
        accuracy, ci95 = mean_and_interval([a for batch in batches for a in self.trainer.accuracies(state, batch)])
        return {"accuracy": accuracy, "ci95": ci95, "episodes": len(numbers)}

    def training_episode(self, number: int) -> LabelledEpisode:
        dataset, seed = self.training_classes, self.settings.seed
        episode = sample_episode(dataset, self.settings.episodes, seed, number)
        images = load_source_images(dataset, episode, side=self.backbone.image_size, seed=seed)
        return LabelledEpisode(images, episode.query_labels)

    def validation_episode(self, number: int) -> LabelledEpisode:
        dataset, seed, view = self.validation_classes, self.settings.seed, self.settings.data.view
        episode = sample_episode(dataset, self.settings.episodes, seed, number)
        images = load_images(dataset, episode, view=view, side=self.backbone.image_size, augment=False, seed=seed)
        return LabelledEpisode(images, episode.query_labels)
