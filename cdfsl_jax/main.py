"""Runs few-shot episodes or a pre-training, and resumes what the work directory already holds.

usage: python -m cdfsl_jax.main --config=FILE[:preset] [--config.KEY=VALUE ...] [--workdir=DIR] [--shard=I/N]
                                [--distributed=auto | --distributed=HOST:PORT --process=I/N]

  --config       configs/tir.py, awcol.py, fast.py, pretrain.py, protonet.py, zero_shot.py, or a file of your own
  --workdir      where results go; by default a folder under runs/ that is named after the config
  --shard        run only episodes I, I + N, ..., or pre-train only those models; shards may share a work directory
  --distributed  join other processes with jax.distributed: auto under srun or on a TPU, else the first one's address
  --process      with an address, this process's number from 0, and how many there are

With --config, --help also lists that config's keys and values.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict

from cdfsl_jax import command_line
from cdfsl_jax.analysis.summary import format_pretraining, format_summary
from cdfsl_jax.config import load_config, to_experiment, to_pretraining
from cdfsl_jax.engine import processes
from cdfsl_jax.engine.pretraining.loop import pretrain
from cdfsl_jax.engine.pretraining.settings import Pretraining
from cdfsl_jax.engine.runner import run
from cdfsl_jax.engine.workdir import Shard, default_workdir, read_results
from cdfsl_jax.errors import require


def main(argv: Sequence[str]) -> None:
    values = command_line.new_flags()
    for name, default in (("config", ""), ("workdir", ""), ("shard", "0/1"), ("distributed", ""), ("process", "")):
        flags.DEFINE_string(name, default, "", flag_values=values)
    command_line.parse_flags(values, argv, known_only=True)
    require(values.config or values.help, "No config was given. Add --config=configs/tir.py for the demo.")
    config = load_config(values.config) if values.config else ConfigDict()
    command_line.require_no_arguments(command_line.override_config(config, values, argv))
    if values.help:
        print(__doc__, *command_line.config_flags(values), sep="\n")
        return
    shard = Shard.parse(values.shard)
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
    results = run(settings, workdir, shard=shard)
    if processes.leave():
        # The other processes may have finished episodes since.
        print(format_summary(settings, read_results(workdir) or results, workdir))


if __name__ == "__main__":
    command_line.exit_after(main)
