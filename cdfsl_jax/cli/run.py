"""Runs few-shot episodes or a pre-training, and resumes what the work directory already holds.

usage: cdfsl run --config=FILE[:preset] [--config.KEY=VALUE ...] [--workdir=DIR] [--shard=I/N]
                 [--distributed=auto | --distributed=HOST:PORT --process=I/N]
   or: python -m cdfsl_jax.main ...

  --config       configs/tir.py, awcol.py, baselines.py, fast.py, meta_learners.py, pretrain.py, protonet.py,
                 zero_shot.py, or your own
  --workdir      where results go; by default a folder under runs/ that is named after the config
  --shard        run only episodes I, I + N, ..., or pre-train only those models; shards may share a work directory
  --distributed  join other processes with jax.distributed: auto under srun or on a TPU, else the first one's address
  --process      with an address, this process's number from 0, and how many there are
  --tuned        set by cdfsl tune: take the settings that validate best, of the candidates in the work directory

With --config, --help also lists that config's keys and values.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl.flags import FlagValues
from filelock import FileLock
from ml_collections import ConfigDict

from cdfsl_jax.analysis.summary import format_pretraining, format_summary
from cdfsl_jax.analysis.tuning import CHOICE, Tuning, flags_of
from cdfsl_jax.cli.arguments import override_config, read_arguments, require_no_arguments
from cdfsl_jax.config import load_config, to_experiment, to_pretraining
from cdfsl_jax.core.errors import require
from cdfsl_jax.core.files import write_json
from cdfsl_jax.engine import processes, runner
from cdfsl_jax.engine.experiment import default_workdir
from cdfsl_jax.engine.processes import Shard
from cdfsl_jax.engine.workdir import read_results
from cdfsl_jax.training.loop import pretrain
from cdfsl_jax.training.settings import Pretraining


def run(argv: Sequence[str]) -> None:
    flags = {"config": "", "workdir": "", "shard": "0/1", "distributed": "", "process": "", "tuned": False}
    values, words, config = read_arguments(__doc__, argv, _load, **flags)
    require_no_arguments(words)
    shard = Shard.parse(values.shard)
    if values.tuned:
        _apply_choice(config, Path(values.workdir).expanduser())
    settings = to_pretraining(config) if "training" in config else to_experiment(config)
    require(values.distributed or not values.process, "--process needs --distributed=HOST:PORT. Or use --shard=I/N.")
    if values.distributed:
        processes.join(values.distributed, Shard.parse(values.process, "--process") if values.process else None)
    if isinstance(settings, Pretraining):
        validations = pretrain(settings, values.workdir, shard=shard)
        if processes.leave():
            print(format_pretraining(settings, validations))
        return
    workdir = Path(values.workdir or default_workdir(settings)).expanduser()
    results = runner.run(settings, workdir, shard=shard)
    if processes.leave():
        # The other processes may have finished episodes since.
        print(format_summary(settings, read_results(workdir) or results, workdir))


def _apply_choice(config: ConfigDict, workdir: Path) -> None:
    """A run that began under another choice is refused before its record changes."""
    choice = Tuning.read(workdir).choose()
    override_config(config, FlagValues(), flags_of(choice["chosen"]))
    runner.open_run(to_experiment(config), workdir)
    with FileLock(workdir / ".choice.lock"):  # Shards start together.
        write_json(workdir / CHOICE, choice)


def _load(values: Any) -> ConfigDict:
    require(values.config or values.help, "No config was given. Add --config=configs/tir.py for the demo.")
    return load_config(values.config) if values.config else ConfigDict()
