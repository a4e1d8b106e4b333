"""Runs an experiment in a work directory, from the checks before it to the summary after it."""

import logging
import os
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from cdfsl_jax.data.dataset import Dataset
from cdfsl_jax.data.episodes import usable_classes
from cdfsl_jax.data.sources import load_dataset
from cdfsl_jax.engine import episode_log
from cdfsl_jax.engine.evaluation import evaluate
from cdfsl_jax.engine.experiment import Experiment, with_dtype
from cdfsl_jax.engine.feeding import Feeder
from cdfsl_jax.engine.layout import plan_layout
from cdfsl_jax.engine.processes import own_place
from cdfsl_jax.engine.programs import Traces
from cdfsl_jax.engine.progress import Progress
from cdfsl_jax.engine.protocol import paper_of, protocol_differences
from cdfsl_jax.engine.results import describe_environment, summarize
from cdfsl_jax.engine.workdir import Shard, Workdir, default_workdir, stored_dtype
from cdfsl_jax.errors import abridge
from cdfsl_jax.methods.method import Setting
from cdfsl_jax.models.backbone import Backbone
from cdfsl_jax.models.loading import load_backbone
from cdfsl_jax.models.pretrained import find_step, read_description

logger = logging.getLogger(__name__)


def run(
    experiment: Experiment,
    workdir: str | os.PathLike[str] | None = None,
    *,
    shard: Shard | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Runs the episodes that the work directory does not hold yet, and returns the content of its `results.json`.

    After `jax.distributed.initialize`, the processes divide the episodes, and each returns when its own are done.

    Raises:
        InputError: for bad settings, data or weights, or a loss that is not finite. Finished episodes are kept.
    """
    started = time.perf_counter()
    directory = Workdir(Path(workdir or default_workdir(experiment)).expanduser(), experiment)
    # Other settings and absent checkpoints are refused before any data is read or downloaded.
    if not directory.stored_config({}):
        for model in experiment.models():
            find_step(model.name)
    dataset = usable_classes(load_dataset(experiment.data), experiment.episodes)
    attempt = _Attempt(experiment, dataset, directory, (shard or Shard()).part(own_place()), started)
    stored = directory.stored_config({"data": attempt.data})
    remaining = len(attempt.numbers) - len(attempt.finished())
    if stored and not remaining:
        inputs = attempt.with_protocol(stored["inputs"])
        attempt.announce(inputs)
        logger.info("There are no episodes left to run.")
        with directory.claim(attempt.shard, inputs, environment=None):
            return attempt.update_results()
    settled = with_dtype(experiment, stored_dtype(stored or {}))
    with settled.model.precision():
        return attempt.run_pending(settled, remaining, progress)


def _describe_weights(name: str, backbone: Backbone) -> dict[str, Any]:
    weights: dict[str, Any] = {"name": name, "sha256": backbone.fingerprint()}
    if step := find_step(name):
        weights["pretraining"] = read_description(step.parent) | {"steps": int(step.name)}
    return weights


class _Attempt:
    """One process's work on a run."""

    def __init__(self, experiment: Experiment, dataset: Dataset, directory: Workdir, shard: Shard, started: float):
        self.experiment, self.dataset, self.directory, self.shard = experiment, dataset, directory, shard
        self.started = started
        self.numbers = shard.of(experiment.episodes.count)
        self.data = {
            "fingerprint": dataset.fingerprint(),
            "classes": len(dataset.class_names),
            "images": len(dataset.ids),
            "warnings": list(dataset.warnings),
        }

    def finished(self) -> dict[int, float]:
        records = episode_log.read_episodes(self.directory.path)
        return {record["episode"]: record["accuracy"] for record in records if record["episode"] in self.numbers}

    def run_pending(self, experiment: Experiment, remaining: int, show_progress: bool) -> dict[str, Any]:
        """`experiment` is this one with its precision settled."""
        episodes = experiment.episodes
        backbones = [load_backbone(model) for model in experiment.models()]
        backbone, *partner = backbones
        layout = plan_layout(experiment.execution, max(remaining, 1), max(b.image_size for b in backbones))
        logger.info("Loading %s ...", " and ".join(b.name for b in backbones))
        setting = Setting(backbone, self.dataset.class_names, episodes.way, episodes.shot, layout.microbatch, *partner)
        method = experiment.method.build(setting)
        size, settings = backbone.image_size, experiment.to_dict()
        inputs = {
            "transductive": method.transductive,
            "steps": method.steps,
            "image_size": size,
            "weights": _describe_weights(settings["model"]["name"], backbone),
            "data": self.data,
        }
        for other in partner:
            inputs["partner"] = _describe_weights(settings["partner"]["name"], other) | {"image_size": other.image_size}
        inputs = self.with_protocol(inputs)
        environment = describe_environment(layout, experiment.model.dtype)
        with self.directory.claim(self.shard, inputs, environment) as log:
            self.announce(inputs)
            finished = self.finished()  # Read again, now that nobody else writes this shard.
            pending = [number for number in self.numbers if number not in finished]
            if finished:
                logger.info("Resuming: %d of %d episodes are done.", len(finished), len(self.numbers))
                self.update_results()
            try:
                feeder = Feeder(experiment, self.dataset, method, layout, size, Traces.of(experiment, setting, method))
                feeder.tabulate(pending, show_progress)
                with closing(Progress(list(finished.values()), len(pending), method.steps, show_progress)) as bar:
                    for records in evaluate(experiment, self.dataset, feeder, layout, size, pending, bar.step):
                        episode_log.append(log, records)
                        bar.finish([record["accuracy"] for record in records])
            finally:
                results = self.update_results()
        return results

    def with_protocol(self, inputs: dict[str, Any]) -> dict[str, Any]:
        differences = protocol_differences(self.experiment, self.dataset, inputs)
        return inputs | {"paper": paper_of(self.experiment.method, inputs).name, "protocol_differences": differences}

    def announce(self, inputs: dict[str, Any]) -> None:
        logger.info("Work directory: %s", self.directory.path)
        for warning in self.dataset.warnings:
            logger.warning("Warning: %s", warning)
        if differences := inputs["protocol_differences"]:
            logger.info("Not the paper's protocol; it differs in %s.", abridge(d["key"] for d in differences))

    def update_results(self) -> dict[str, Any]:
        count, seconds = self.experiment.episodes.count, time.perf_counter() - self.started
        return self.directory.update_results(lambda: summarize(self.directory.path, count, seconds))
