"""Submits a sweep as Slurm job arrays.

    python launch/slurm.py configs/sweeps/tir_table5.py --data=PATH/TO/DATA --shards=4 --sbatch="--gres=gpu:1"

It is the same as `cdfsl launch slurm`. Add --help for the flags.
"""

from cdfsl_jax import command_line
from cdfsl_jax.commands import launch

if __name__ == "__main__":
    command_line.exit_after(lambda argv: launch.run(["slurm", *argv]))
