"""Several processes of one job, joined by `jax.distributed`."""

import os
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental import multihost_utils

from cdfsl_jax.engine.workdir import Shard
from cdfsl_jax.errors import InputError, first_line, require

# A process that has finished waits this long for the others, since the first one hosts their coordinator.
_PATIENCE_SECONDS = 30 * 24 * 3600


def join(coordinator: str, process: Shard | None) -> None:
    """`coordinator` is the first process's `HOST:PORT`, or `auto` under Slurm, Open MPI or on a TPU."""
    is_automatic = coordinator == "auto"
    require(
        is_automatic or re.fullmatch(r"\S+:\d{1,5}", coordinator),
        f"--distributed cannot be {coordinator!r}. Write auto, or the first process's HOST:PORT.",
    )
    require(
        is_automatic == (process is None),
        "Give either --distributed=auto alone, or --distributed=HOST:PORT with --process=I/N.",
    )
    options: dict[str, Any] = {"local_device_ids": own_gpus(os.environ)}
    if process:
        options |= {"coordinator_address": coordinator, "process_id": process.index, "num_processes": process.count}
        options["cluster_detection_method"] = "deactivate"
        if coordinator.startswith(("127.", "localhost:", "[::1]:")):  # JAX would listen on every interface.
            options["coordinator_bind_address"] = coordinator
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(**options, shutdown_timeout_seconds=_PATIENCE_SECONDS)
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other processes ({first_line(error)[:120]}). "
            "Check --distributed; auto needs Slurm's srun, Open MPI or a TPU."
        ) from error


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Which of the GPUs that this Slurm task sees are its own, or None to leave the choice to JAX.

    JAX takes the one with the task's number on its node, which is right only if every task sees one GPU for each task.
    """
    visible = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    tasks_by_node = environment.get("SLURM_STEP_TASKS_PER_NODE")  # Such as 4(x2),1.
    if not (visible and tasks_by_node) or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    gpus = list(range(len(visible.split(","))))
    is_unbound = "none" in environment.get("SLURM_GPU_BIND", "") + environment.get("SLURM_TRES_BIND", "")
    if ("SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get("SLURM_TRES_PER_TASK", "")) and not is_unbound:
        return gpus
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks_by_node)
    tasks = [int(count) for count, nodes in counts for _ in range(int(nodes or 1))][int(environment["SLURM_NODEID"])]
    share = max(len(gpus) // tasks, 1)
    first = int(environment["SLURM_LOCALID"]) * share % len(gpus)
    return gpus[first : first + share]


def leave() -> bool:
    """Waits for the other processes. Returns whether this is the first, which speaks for all."""
    is_first = own_place().index == 0
    jax.distributed.shutdown()
    return is_first


def own_place() -> Shard:
    """Of this process among those of the job. A lone process does not start its devices to find out."""
    return Shard(jax.process_index(), jax.process_count()) if jax.distributed.is_initialized() else Shard()


def from_first(arrays: Any, team: Shard) -> Any:
    """The first process's values. The others give any of the same shapes."""
    return multihost_utils.broadcast_one_to_all(arrays) if team.count > 1 else arrays
