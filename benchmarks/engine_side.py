"""This library's side of benchmarks/speed.py: the engine's own executor, with the layout that it would choose."""

import os
import time
from dataclasses import replace

import flops
import jax
import jax.numpy as jnp
import numpy as np
from workloads import NAMES, SIDE, Job, Measurement, peak_of_process, product_rate, seconds_of

import cdfsl_jax as cdfsl
from cdfsl_jax.command_line import start_up_quickly
from cdfsl_jax.data.episodes import EpisodeImages
from cdfsl_jax.engine.evaluation import automatic_episodes
from cdfsl_jax.engine.executor import EpisodeInput, Executor
from cdfsl_jax.engine.layout import plan_layout


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def rate(job: Job) -> float:
    def make_product(size):
        matrix = jax.random.normal(jax.random.key(0), (size, size), job.dtype)
        return lambda: jnp.dot(matrix, matrix).block_until_ready()

    with _experiment(job).model.precision():
        return product_rate(make_product, job.gpu)


def step_flops(*jobs: Job) -> list[float]:
    return [flops.of_episode(_experiment(job), NAMES).step for job in jobs]


def measure(job: Job) -> Measurement:
    """Compilation is all the time that JAX spends tracing, lowering and compiling, or reading its cache."""
    os.environ["CDFSL_CACHE"] = job.cache("jax")
    jax.config.update("jax_compilation_cache_dir", None)
    start_up_quickly()
    spans = []
    jax.monitoring.register_event_time_span_listener(
        lambda event, start, end, **_: spans.append((start, end)) if "/compile/" in event else None
    )
    experiment = _experiment(job)
    with experiment.model.precision():
        first, *partner = map(cdfsl.load_backbone, experiment.models())
        layout = plan_layout(experiment.execution, experiment.episodes.count, SIDE)
        method = experiment.method.build(cdfsl.Setting(first, NAMES, 5, job.workload.shot, layout.microbatch, *partner))
        layout = replace(layout, episodes_per_device=automatic_episodes(experiment, method, layout, SIDE))
        support, labels, queries = job.workload.images(job.queries)
        if method.image_sizes:
            support, queries = (support, support), (queries, queries)
        images = EpisodeImages(support, labels, queries)
        batch = [EpisodeInput(number, np.arange(5), images) for number in range(layout.batch_size)]
        executor, ends = Executor(method, layout, experiment.seed), []
        outcome, *_ = executor.run(batch, lambda: ends.append(time.perf_counter()))
        whole = seconds_of(lambda: executor.run(batch)) / len(batch) if job.whole else None
    peak = layout.devices[0].memory_stats()["peak_bytes_in_use"] if job.gpu else peak_of_process()
    return Measurement(np.diff(ends) / len(batch), whole, _covered(spans), peak, float(outcome.losses[0]))


def _experiment(job: Job) -> cdfsl.Experiment:
    jax.config.update("jax_platforms", None if job.gpu else "cpu")
    shared = {"episodes": cdfsl.EpisodeConfig(shot=job.workload.shot), "execution": cdfsl.ExecutionConfig(devices=1)}
    if job.workload.method == "tir":
        recipe = cdfsl.Finetune(steps=job.steps, augment=job.workload.views > 1)
        return cdfsl.Experiment(recipe, cdfsl.ModelConfig(job.folder / "clip", dtype=job.dtype), **shared)
    model, partner = cdfsl.ModelConfig(job.folder / "first", SIDE, job.dtype), job.folder / "second"
    return cdfsl.Experiment(cdfsl.Awcol(steps=job.steps), model, partner=cdfsl.PartnerConfig(partner, SIDE), **shared)


def _covered(spans: list[tuple[float, float]]) -> float:
    """The length of their union, since one function's tracing holds that of others."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total
