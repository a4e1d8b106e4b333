"""This library's engine beside PyTorch + PEFT, eager and compiled, on the papers' recipes at full size.

    python benchmarks/speed.py

Needs the torch extra and a quiet Linux machine, but no network: the models have random weights. Each measurement has
a process of its own. If both JAX and PyTorch see a GPU, it times whole episodes in bfloat16, within eight minutes.
Otherwise it times a few steps in float32 on the CPU, which takes about half an hour on two cores.
"""

import argparse
import importlib
import math
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from workloads import Job, Measurement, Workload

# Five views of one image are as much work as five images, so one row serves for both.
WORKLOADS = {
    "tir5": ("TIR, 1-shot", Workload("tir", 1)),
    "tir25": ("TIR, 5-shot or augmented 1-shot", Workload("tir", 5)),
    "tir125": ("TIR, augmented 5-shot", Workload("tir", 5, views=5)),
    "awcol": ("AWCoL, 5-shot", Workload("awcol", 5)),
}
OURS, EAGER, COMPILED, WARM = "cdfsl_jax", "PyTorch", "`torch.compile`", "warm"
# The negative labels of AWCoL are drawn apart on each side, which moves its loss by less than this.
LOSS_TOLERANCE = {("tir", "float32"): 1e-4, ("awcol", "float32"): 1e-3}
GPU_SECONDS = 8 * 60 - 15


def call(module: str, function: str, *arguments):
    return getattr(importlib.import_module(module), function)(*arguments)


def in_new_process(deadline: float, *what):
    """None if the deadline comes first."""
    if time.monotonic() >= deadline:
        return None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(call, *what).result(deadline - time.monotonic() if math.isfinite(deadline) else None)
        except TimeoutError:
            for process in multiprocessing.active_children():
                process.kill()
            return None


def measure_all(jobs: dict[str, Job], compiled: bool, deadline: float) -> dict[tuple[str, str], Measurement | None]:
    """What is slowest to start comes last, so that a deadline costs the fewest rows."""
    plan = []
    for name, job in jobs.items():
        plan += [(name, OURS, "engine_side", job), (name, EAGER, "peer_side", job, False)]
    plan += [(name, COMPILED, "peer_side", job, True) for name, job in jobs.items() if compiled]
    # The number of steps is not part of the program, as long as each of AWCoL's models that had a turn gets one.
    plan += [
        (name, WARM, "engine_side", job._replace(steps=min(job.steps, 6) if job.workload.method == "awcol" else 1))
        for name, job in jobs.items()
    ]
    measured = {}
    for name, side, module, *arguments in plan:
        print(f"{name}: {side} ...", file=sys.stderr, flush=True)
        measured[name, side] = in_new_process(deadline, module, "measure", *arguments)
    return measured


def row(own: Measurement, ours: Measurement | None, warm: Measurement | None, least_seconds: float) -> list[str]:
    steps, step = own.step_seconds, np.median(own.step_seconds)
    ratio = ours and (own.episode_seconds or step) / (ours.episode_seconds or np.median(ours.step_seconds))
    compilation = "" if own.compile_seconds is None else f"{own.compile_seconds:.1f}"
    return [
        f"{step:.3g} ({steps.min():.3g} to {steps.max():.3g})",
        *([f"{3600 / own.episode_seconds:.0f}"] if own.episode_seconds else []),
        f"{ratio:.2f}" if ratio else "",
        f"{100 * least_seconds / step:.0f}%",
        f"{own.peak_bytes / 1e9:.1f}",
        compilation + (f", then {warm.compile_seconds:.1f}" if warm else ""),
    ]


def print_table(measured: dict, step_flops: dict[str, float], rate: float, whole: bool) -> None:
    columns = ["Work", "Side", "Seconds a step (range)", *["Episodes an hour"] * whole, "Time over ours"]
    columns += ["Share of the rate", "Peak memory, GB", "Compilation, s"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name, flops in step_flops.items():
        for side in (side for side in (OURS, EAGER, COMPILED) if (name, side) in measured):
            own, warm = measured[name, side], measured[name, WARM] if side == OURS else None
            cells = row(own, measured[name, OURS], warm, flops / rate) if own else ["not reached in time"]
            work = f"{WORKLOADS[name][0]}: {flops / 1e12:.2f} TFLOP" if side == OURS else ""
            print("|", " | ".join([work, side, *cells]), "|")


def check_losses(measured: dict, jobs: dict[str, Job]) -> None:
    for name, job in jobs.items():
        losses = [own.first_loss for (work, _), own in measured.items() if work == name and own]
        print(f"First losses of {name}:", *(f"{loss:.5f}" for loss in losses))
        if losses and not np.ptp(losses) <= LOSS_TOLERANCE.get((job.workload.method, job.dtype), 0.03):
            raise SystemExit("The sides computed different losses, so their times cannot be compared.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"))
    parser.add_argument("--steps", type=int, help="of an episode, 3 or more; 100 on a GPU, else 5")
    parser.add_argument("--whole", action="store_true", help="time whole episodes on a CPU too")
    arguments, started = parser.parse_args(), time.monotonic()
    if arguments.steps is not None and arguments.steps < 3:
        parser.error("--steps must be 3 or more, since the first and the last are not timed")
    gpu = all(in_new_process(math.inf, side, "has_gpu") for side in ("engine_side", "peer_side"))
    dtype, whole = arguments.dtype or ("bfloat16" if gpu else "float32"), gpu or arguments.whole
    with tempfile.TemporaryDirectory() as folder:
        steps = arguments.steps or (100 if gpu else 5)
        jobs = {name: Job(WORKLOADS[name][1], Path(folder), gpu, dtype, steps, whole) for name in arguments.only}
        in_new_process(math.inf, "peer_side", "write_models", Path(folder))
        step_flops = dict(zip(jobs, in_new_process(math.inf, "engine_side", "step_flops", *jobs.values()), strict=True))
        rates = [
            in_new_process(math.inf, side, "rate", jobs[arguments.only[0]]) for side in ("engine_side", "peer_side")
        ]
        measured = measure_all(jobs, not arguments.no_compile, started + GPU_SECONDS if gpu else math.inf)
    print(
        f"{dtype} on the {'GPU' if gpu else 'CPU'}. Large matrix products reach {rates[0] / 1e9:,.0f} GFLOP/s in JAX "
        f"and {rates[1] / 1e9:,.0f} in PyTorch; shares are of the higher.\n"
    )
    print_table(measured, step_flops, max(rates), whole)
    check_losses(measured, jobs)


if __name__ == "__main__":
    main()
