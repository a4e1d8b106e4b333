"""Seconds a step of the paper's AWCoL recipe on a CPU, beside PyTorch doing the same work.

    python benchmarks/awcol_step_time.py [--size 84 224]

Needs the torch extra and a quiet Linux machine, but no network: the two ResNet10s have random weights.
A step takes 25 support images and 75 queries through one model, with batch statistics, and Adam updates all of it.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from step_time import in_new_process

TIMED_STEPS = 4
LABELS = np.arange(25) // 5


def images(size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (100, size, size, 3), np.uint8)


def write_models(folder: Path) -> None:
    import torch
    from awcol_peer import ResNet10
    from safetensors.torch import save_file

    torch.manual_seed(0)
    for name in ("first", "second"):
        (folder / name).mkdir()
        save_file(ResNet10().state_dict(), folder / name / "model.safetensors")
        settings = {"architecture": "resnet10", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
        (folder / name / "config.json").write_text(json.dumps(settings))


def time_jax(folder: Path, size: int) -> tuple[list[float], float]:
    """The times at which consecutive steps ended, and the first loss."""
    import jax

    import cdfsl_jax as cdfsl
    from cdfsl_jax.data.episodes import EpisodeImages
    from cdfsl_jax.engine.executor import EpisodeInput, Executor, plan_layout

    jax.config.update("jax_platforms", "cpu")
    layout = plan_layout(cdfsl.ExecutionConfig(), episodes=1, image_size=size)
    first, second = (cdfsl.load_backbone(cdfsl.ModelConfig(folder / name, size)) for name in ("first", "second"))
    # The engine reports every step but the last, and the first includes compilation.
    recipe = cdfsl.Awcol(steps=TIMED_STEPS + 2, turn=TIMED_STEPS + 2)
    method = recipe.build(cdfsl.Setting(first, tuple("abcde"), 5, 5, layout.microbatch, second))
    support, queries = np.split(images(size), [len(LABELS)])
    episode = EpisodeInput(0, np.arange(5), EpisodeImages((support, support), LABELS, (queries, queries)))
    ends: list[float] = []
    (outcome,) = Executor(method, layout, seed=0).run([episode], lambda: ends.append(time.perf_counter()))
    return ends, float(outcome.losses[0])


def time_torch(folder: Path, size: int, channels_last: bool) -> tuple[list[float], float]:
    import torch
    from awcol_peer import CoLearning, ResNet10
    from safetensors.torch import load_file

    layout = torch.channels_last if channels_last else torch.contiguous_format
    pixels = (
        torch.tensor((images(size) / 255 - 0.5) / 0.25).float().permute(0, 3, 1, 2).contiguous(memory_format=layout)
    )
    models = [ResNet10().to(memory_format=layout) for _ in range(2)]
    for model, name in zip(models, ("first", "second"), strict=True):
        model.load_state_dict(load_file(folder / name / "model.safetensors"))
    pair = CoLearning([lambda m=m: m(pixels) for m in models], [m.parameters() for m in models], torch.tensor(LABELS))
    steps = [(pair.step(0, torch.randint(1, 5, (75,))), time.perf_counter()) for _ in range(TIMED_STEPS + 1)]
    return [end for _, end in steps], steps[0][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, nargs="+", default=[84])
    sizes = parser.parse_args().size
    sides = {"cdfsl_jax": (time_jax,), "PyTorch": (time_torch, False), "PyTorch, channels last": (time_torch, True)}
    print("| Implementation | Pixels | Seconds a step (range) | Peak memory, GB | First loss |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_models, Path(folder))
        for size in sizes:
            losses = []
            for name, (function, *options) in sides.items():
                (ends, loss), peak = in_new_process(function, Path(folder), size, *options)
                steps = np.diff(ends)
                losses.append(loss)
                timing = f"{statistics.median(steps):.2f} ({steps.min():.2f} to {steps.max():.2f})"
                print(f"| {name} | {size} | {timing} | {peak:.1f} | {loss:.4f} |", flush=True)
            if np.ptp(losses) > 1e-3:  # The negative labels are drawn apart, which moves the loss by less.
                raise SystemExit("The sides computed different losses, so their times cannot be compared.")


if __name__ == "__main__":
    main()
