"""usage: cdfsl launch local|slurm|tpu SWEEP... [--data=DIR] [--workdir=DIR] [--dry_run] [--config.KEY=VALUE ...]

Runs what is missing of the sweeps, such as configs/sweeps/tir_table5.py, and then writes their tables.

  --data            the folder that holds the data sets' folders
  --workdir         where runs and tables go; by default runs/sweeps
  --dry_run         print what would be run or submitted, and change nothing
  --config.KEY      for every row that has the key and does not set it itself
  --pretrain.KEY    for the pre-training
  --shards          how many tasks share each run

slurm:
  --sbatch          more options for sbatch, such as "--partition=gpu --gres=gpu:1 --time=8:00:00"
  --sbatch_report   those for the report's job, which needs no GPU; by default the same
  --at_once         how many tasks of an array may run at the same time

tpu:
  --tpu             the TPU VM's name
  --gcloud          more options for gcloud, such as "--zone=us-central2-b --project=mine"
"""

import logging
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import flags

from cdfsl_jax.cli.arguments import read_arguments
from cdfsl_jax.cli.sweeps import Request, plan_campaign
from cdfsl_jax.core.errors import InputError, counted, require, require_choice
from cdfsl_jax.launching.local import Local
from cdfsl_jax.launching.plan import Plan, plan_missing, prepare
from cdfsl_jax.launching.slurm import Slurm
from cdfsl_jax.launching.tpu import Tpu

_OWN_FLAGS = {"local": (), "slurm": ("sbatch", "sbatch_report", "at_once"), "tpu": ("tpu", "gcloud")}
_MAX_SHARDS = 1000

logger = logging.getLogger(__name__)


def run(argv: Sequence[str], usage: str = __doc__, tunes: bool = False) -> None:
    keys = {word[2:].partition("=")[0] for word in argv if word.startswith(("--config.", "--pretrain."))}
    texts = dict.fromkeys(["data", "sbatch", "sbatch_report", "tpu", "gcloud", *keys], "")
    argv = [word.replace("-run", "_run", 1) if word.startswith(("--dry-run", "--nodry-run")) else word for word in argv]
    values, arguments, _ = read_arguments(
        usage, argv, workdir="runs/sweeps", dry_run=False, shards=1, at_once=0, **texts
    )
    if tunes and arguments and arguments[0] not in _OWN_FLAGS:
        arguments.insert(0, "local")
    require(len(arguments) >= 2, "Say where and what, as in: cdfsl launch local configs/sweeps/tir_table5.py")
    require(1 <= values.shards <= _MAX_SHARDS, f"--shards must be from 1 to {_MAX_SHARDS}.")
    require(values.at_once >= 0, "--at_once must be 1 or more, or 0 for no limit.")
    target, *sweeps = arguments
    require_choice("The launcher", target, _OWN_FLAGS)
    for other, names in _OWN_FLAGS.items():
        for name in names:
            require(other == target or not values[name].present, f"--{name} is for the {other} launcher only.")

    def settings(prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): getattr(values, key) for key in sorted(keys) if key.startswith(prefix)}

    workdir, data = (Path(text).expanduser().resolve() for text in (values.workdir, values.data))
    require(data.is_dir(), f"--data={values.data} is not a folder. Name the one that holds the data sets' folders.")
    require(workdir.is_dir() or not workdir.exists(), f"{workdir} is a file. Choose another --workdir.")
    request = Request(workdir, data if values.data else None, settings("config."), settings("pretrain."))
    campaign = plan_campaign(sweeps, request)
    has_grid = any(job.tuning for job in campaign.jobs)
    require(has_grid or not tunes, 'There is nothing to tune. Give the sweep a grid={"ROW": {"KEY": [VALUES]}}.')
    plan = plan_missing(campaign, values.shards)
    launcher = _launcher(target, plan, values)
    logger.info("Left to run: %s.", counted(len(plan.tasks), "task", "tasks"))
    if values.dry_run:
        sys.stdout.flush()
        sys.stdout.buffer.write(f"{launcher.describe()}\n".encode(errors="surrogateescape"))
        return
    launcher.check()
    jax.config.update("jax_platforms", "cpu")  # The accelerators are for the tasks.
    prepare(plan)
    launcher.launch()


def _launcher(target: str, plan: Plan, values: flags.FlagValues) -> Local | Slurm | Tpu:
    def words(name: str) -> list[str]:
        try:
            return shlex.split(values[name].value)
        except ValueError as error:
            raise InputError(f"Cannot read --{name} ({error}). Write it as you would in a shell.") from error

    if target == "slurm":
        for_report = "sbatch_report" if values["sbatch_report"].present else "sbatch"
        return Slurm(plan, words("sbatch"), words(for_report), values.at_once)
    return Tpu(plan, values.tpu, words("gcloud")) if target == "tpu" else Local(plan)
