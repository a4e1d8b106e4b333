"""Runs an experiment in a work directory, from the checks before it to the summary after it."""

import logging
import os
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import jax

from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import usable_classes
from cdfsl_jax.data.sources import load_dataset
from cdfsl_jax.engine import episode_log
from cdfsl_jax.engine.evaluation import evaluate
from cdfsl_jax.engine.executor import plan_layout
from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.engine.progress import Progress
from cdfsl_jax.engine.protocol import protocol_differences
from cdfsl_jax.engine.results import describe_environment, summarize
from cdfsl_jax.engine.workdir import Shard, Workdir, default_workdir
from cdfsl_jax.errors import abridge
from cdfsl_jax.methods.method import Setting
from cdfsl_jax.models.loading import load_backbone

logger = logging.getLogger(__name__)


def run(
    experiment: Experiment,
    workdir: str | os.PathLike[str] | None = None,
    *,
    shard: Shard | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Runs the episodes that the work directory does not hold yet, and returns the content of its `results.json`.

    Raises:
        InputError: for bad settings, data or weights, or a loss that is not finite. Finished episodes are kept.
    """
    started = time.perf_counter()
    directory = Workdir(Path(workdir or default_workdir(experiment)).expanduser(), experiment)
    directory.stored_config({})  # Other settings are refused before any data is read or downloaded.
    dataset = usable_classes(load_dataset(experiment.data), experiment.episodes)
    attempt = _Attempt(experiment, dataset, directory, shard or Shard(), started)
    stored = directory.stored_config({"data": attempt.data})
    remaining = len(attempt.numbers) - len(attempt.finished())
    if stored and not remaining:
        attempt.announce(stored["inputs"]["image_size"])
        logger.info("There are no episodes left to run.")
        with directory.claim(attempt.shard, stored["inputs"], environment=None):
            return attempt.update_results(stored["inputs"]["image_size"])
    # Otherwise accelerators would multiply float32 matrices in a shorter format.
    with jax.default_matmul_precision("highest" if experiment.model.resolved_dtype() == "float32" else None):
        return attempt.run_pending(remaining, progress)


class _Attempt:
    """One process's work on a run."""

    def __init__(self, experiment: Experiment, dataset: Dataset, directory: Workdir, shard: Shard, started: float):
        self.experiment, self.dataset, self.directory, self.shard = experiment, dataset, directory, shard
        self.started = started
        self.numbers = range(shard.index, experiment.episodes.count, shard.count)
        self.data = {
            "fingerprint": dataset.fingerprint(),
            "classes": len(dataset.class_names),
            "images": len(dataset.ids),
            "warnings": list(dataset.warnings),
        }

    def finished(self) -> dict[int, float]:
        records = episode_log.read_episodes(self.directory.path)
        return {record["episode"]: record["accuracy"] for record in records if record["episode"] in self.numbers}

    def run_pending(self, remaining: int, show_progress: bool) -> dict[str, Any]:
        experiment, episodes = self.experiment, self.experiment.episodes
        backbone = load_backbone(experiment.model)
        size = backbone.image_size
        layout = plan_layout(experiment.execution, max(remaining, 1), size)
        logger.info("Loading %s ...", backbone.name)
        method = experiment.method.build(
            Setting(backbone, self.dataset.class_names, episodes.way, episodes.shot, layout.microbatch)
        )
        inputs = {
            "transductive": method.transductive,
            "steps": method.steps,
            "image_size": size,
            "weights": {"name": experiment.to_dict()["model"]["name"], "sha256": backbone.fingerprint()},
            "data": self.data,
        }
        environment = describe_environment(layout, experiment.model.resolved_dtype())
        with self.directory.claim(self.shard, inputs, environment) as log:
            self.announce(size)
            finished = self.finished()  # Read again, now that nobody else writes this shard.
            pending = [number for number in self.numbers if number not in finished]
            if finished:
                logger.info("Resuming: %d of %d episodes are done.", len(finished), len(self.numbers))
                self.update_results(size)
            try:
                with closing(Progress(list(finished.values()), len(pending), method.steps, show_progress)) as bar:
                    for records in evaluate(experiment, self.dataset, method, layout, size, pending, bar.step):
                        episode_log.append(log, records)
                        bar.finish([record["accuracy"] for record in records])
            finally:
                results = self.update_results(size)
        return results

    def announce(self, image_size: int) -> None:
        logger.info("Work directory: %s", self.directory.path)
        for warning in self.dataset.warnings:
            logger.warning("Warning: %s", warning)
        if differences := protocol_differences(self.experiment, self.dataset, image_size):
            logger.info("Not the paper's protocol; it differs in %s.", abridge(d["key"] for d in differences))

    def update_results(self, image_size: int) -> dict[str, Any]:
        differences = protocol_differences(self.experiment, self.dataset, image_size)
        count, seconds = self.experiment.episodes.count, time.perf_counter() - self.started
        return self.directory.update_results(lambda: summarize(self.directory.path, count, differences, seconds))
