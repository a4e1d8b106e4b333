"""Runs a sweep on the workers of a TPU VM. It has not run on a TPU.

    python launch/tpu.py configs/sweeps/tir_table5.py --data=PATH/TO/DATA --tpu=NAME --gcloud=--zone=ZONE

It is the same as `cdfsl launch tpu`. Add --help for the flags.
"""

from cdfsl_jax.cli import dispatch
from cdfsl_jax.cli.process import exit_after

if __name__ == "__main__":
    exit_after(lambda argv: dispatch(["launch", "tpu", *argv]))
