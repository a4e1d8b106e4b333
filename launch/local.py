"""Runs a sweep on this machine.

    python launch/local.py configs/sweeps/tir_table5.py --data=PATH/TO/DATA

It is the same as `cdfsl launch local`. Add --help for the flags.
"""

from cdfsl_jax.cli import dispatch
from cdfsl_jax.cli.process import exit_after

if __name__ == "__main__":
    exit_after(lambda argv: dispatch(["launch", "local", *argv]))
