"""Where the time of a step goes on a CPU, by kind of operation.

    python benchmarks/operations.py tir5 tir5:bfloat16 awcol

Needs the torch extra, which writes the random models. XLA runs operations side by side, so each instant counts for the
first kind in the table that is under way.
"""

import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import engine_side
import jax
from speed import in_new_process
from workloads import OURS, WORKLOADS, Job

# Searched for in a compiled operation's name, followed by that of the code which it came from.
KINDS = {
    "Large products and convolutions": r"^(ynn|dot|conv).*(/(qkv|out|up|down)/(\S*/)?dot_general|conv_general_dilated)",
    "Attention": r"bht[sc]|AttentionSublayer/(exp|reduce|sub|div|mul|transpose)",
    "Other products: adapters, kernels' gradients": r"^(dot|ynn_fusion\S* (\S*dot_general)?$)",
    "Norms and pooling": r"norm|Norm|stem",
    "Activations and residuals": r"MlpSublayer|relu|ResidualBlock|blocks_\d",
    "Dropout": r"threefry|random_bits|_where",
    "Copies: out of the stack, into it, windows": r"^\S*(copy|slice|concatenate|broadcast|pad|transpose)",
    "The rest": "",
}


def kinds_over_time(folder: Path, program: str) -> Counter:
    origins = dict(re.findall(r'%?([\w.-]+) = .*op_name="(.*?)"', program))
    trace = jax.profiler.ProfileData.from_file(str(next(folder.glob("trace/**/*.xplane.pb"))))
    events = [event for plane in trace.planes for line in plane.lines for event in line.events]
    changes = []
    for event in events:
        name = event.name.removeprefix("end: ")
        if (name != event.name or "hlo_op" in dict(event.stats)) and not re.match("while|cond|call", name):
            text = f"{name} {origins.get(name, '')}"
            kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, text))
            changes.append((event.start_ns, kind, 1 if name == event.name else -1))
    seconds, running, before = Counter(), Counter(), 0
    for now, kind, change in sorted(changes):
        if before:
            seconds[next((kind for kind in KINDS if running[kind] > 0), "The rest")] += (now - before) / 1e9
        running[kind] += change
        before = now
    return seconds


def profile(job: Job) -> Counter:
    folder = job.folder / re.sub(r"\W", "", job.workload.title + job.dtype)
    os.environ["XLA_FLAGS"] = f"--xla_dump_to={folder / 'dump'} --xla_dump_hlo_module_re=jit__lambda"
    steps = engine_side.rounds(job)
    jax.block_until_ready(next(steps))
    *_, step = sorted(folder.glob("dump/*cpu_after_optimizations.txt"))
    with jax.profiler.trace(str(folder / "trace")):
        jax.block_until_ready(next(steps))
    return kinds_over_time(folder, step.read_text())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        in_new_process("peer_side", "write_models", Path(scratch))
        choices = (argument.partition(":") for argument in sys.argv[1:])
        jobs = [Job(WORKLOADS[name], Path(scratch), False, dtype or "float32", OURS) for name, _, dtype in choices]
        profiles = [in_new_process("operations", "profile", job) for job in jobs]
    print("| Operations |", *(f"{job.workload.title}, {job.dtype} |" for job in jobs))
    print("|---" * (1 + len(jobs)) + "|")
    for kind in KINDS:
        print(f"| {kind} |", *(f"{100 * own[kind] / own.total():.0f}% |" for own in profiles))
