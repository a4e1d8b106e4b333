"""Seconds a step and peak memory of the paper's TIR recipe on a CPU, beside PyTorch + PEFT doing the same work.

    python benchmarks/step_time.py [--augmented]

Needs the torch extra and a quiet Linux machine, but no network: the CLIP ViT-B/16 has random weights.
Each side runs in its own process. --augmented adds this library's step on 125 views, which takes minutes.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

NAMES = ("annual crop land", "forest", "highway or road", "river", "sea or lake")
TIMED_STEPS = 3


def support_set(count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).integers(0, 256, (count, 224, 224, 3), np.uint8), np.arange(count) % len(NAMES)


def time_jax(folder: Path, images: int) -> tuple[list[float], float]:
    """The times at which consecutive steps ended, and the first loss."""
    import jax

    import cdfsl_jax as cdfsl
    from cdfsl_jax.data.episodes import EpisodeImages
    from cdfsl_jax.engine.executor import EpisodeInput, Executor, plan_layout

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_default_matmul_precision", "highest")
    layout = plan_layout(cdfsl.ExecutionConfig(), episodes=1, image_size=224)
    setting = cdfsl.Setting(cdfsl.load_backbone(cdfsl.ModelConfig(str(folder))), NAMES, 5, 5, layout.microbatch)
    # The engine reports every step but the last, and the first includes compilation.
    executor = Executor(cdfsl.Finetune(steps=TIMED_STEPS + 2).build(setting), layout, seed=0)
    support, labels = support_set(images)
    ends: list[float] = []
    episode = EpisodeInput(0, np.arange(5), EpisodeImages(support, labels, support[:5]))
    (outcome,) = executor.run([episode], lambda: ends.append(time.perf_counter()))
    return ends, float(outcome.losses[0])


def time_torch(folder: Path, images: int) -> tuple[list[float], float]:
    from torch_peer import make_step

    step = make_step(folder, NAMES, *support_set(images))
    losses, ends = zip(*((step(), time.perf_counter()) for _ in range(TIMED_STEPS + 1)), strict=True)
    return list(ends), losses[0]


def write_model(folder: Path) -> None:
    from torch_peer import write_random_clip

    write_random_clip(folder, NAMES)


def with_peak_memory(function, *arguments):
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(with_peak_memory, function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--augmented", action="store_true")
    rows = [("PyTorch + PEFT", time_torch, 25), ("cdfsl_jax", time_jax, 25)]
    rows += [("cdfsl_jax", time_jax, 125)] * parser.parse_args().augmented
    seconds, losses = [], []
    print("| Implementation | Images | Seconds a step (range) | Peak memory, GB | First loss |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_model, Path(folder))
        for name, function, images in rows:
            (ends, loss), peak = in_new_process(function, Path(folder), images)
            steps = np.diff(ends)
            seconds.append(statistics.median(steps))
            losses.append(loss)
            timing = f"{seconds[-1]:.1f} ({steps.min():.1f} to {steps.max():.1f})"
            print(f"| {name} | {images} | {timing} | {peak:.1f} | {loss:.5f} |", flush=True)
    if abs(losses[0] - losses[1]) > 1e-4:
        raise SystemExit("The two sides computed different losses, so their times cannot be compared.")
    print(f"\nAt 25 images, cdfsl_jax is {seconds[0] / seconds[1]:.2f} times as fast.")


if __name__ == "__main__":
    main()
