"""Runs few-shot episodes or a pre-training, and resumes what the work directory already holds.

usage: python -m cdfsl_jax.main --config=FILE[:preset] [--config.KEY=VALUE ...] [--workdir=DIR] [--shard=I/N]

  --config   configs/tir.py, awcol.py, fast.py, pretrain.py, protonet.py, zero_shot.py, or a file of your own
  --workdir  where results go; by default a folder under runs/ that is named after the config
  --shard    run only episodes I, I + N, ..., or pre-train only those models; shards may share a work directory

With --config, --help also lists that config's keys and values.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict

from cdfsl_jax import command_line
from cdfsl_jax.analysis.summary import format_pretraining, format_summary
from cdfsl_jax.config import load_config, to_experiment, to_pretraining
from cdfsl_jax.engine.pretraining.loop import pretrain
from cdfsl_jax.engine.runner import run
from cdfsl_jax.engine.workdir import Shard, default_workdir
from cdfsl_jax.errors import require


def main(argv: Sequence[str]) -> None:
    values = command_line.new_flags()
    for name, default in (("config", ""), ("workdir", ""), ("shard", "0/1")):
        flags.DEFINE_string(name, default, "", flag_values=values)
    command_line.parse_flags(values, argv, known_only=True)
    require(values.config or values.help, "No config was given. Add --config=configs/tir.py for the demo.")
    config = load_config(values.config) if values.config else ConfigDict()
    command_line.require_no_arguments(command_line.override_config(config, values, argv))
    if values.help:
        print(__doc__, *command_line.config_flags(values), sep="\n")
        return
    shard = Shard.parse(values.shard)
    if "training" in config:
        settings = to_pretraining(config)
        print(format_pretraining(settings, pretrain(settings, values.workdir, shard=shard)))
        return
    experiment = to_experiment(config)
    workdir = Path(values.workdir or default_workdir(experiment))
    print(format_summary(experiment, run(experiment, workdir, shard=shard), workdir))


if __name__ == "__main__":
    command_line.exit_after(main)
