"""Several processes of one job, joined by `jax.distributed`."""

import re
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
    options: dict[str, Any] = {}
    if process:
        options = {"coordinator_address": coordinator, "process_id": process.index, "num_processes": process.count}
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
