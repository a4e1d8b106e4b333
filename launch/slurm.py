"""Submits a sweep as Slurm job arrays.

    python launch/slurm.py configs/sweeps/tir_table5.py --data=PATH/TO/DATA --shards=4 --sbatch="--gres=gpu:1"

It is the same as `cdfsl launch slurm`. Add --help for the flags.
"""

from cdfsl_jax.cli import dispatch
from cdfsl_jax.cli.process import exit_after

if __name__ == "__main__":
    exit_after(lambda argv: dispatch(["launch", "slurm", *argv]))
