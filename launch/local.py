"""Runs a sweep on this machine.

    python launch/local.py configs/sweeps/tir_table5.py --data=PATH/TO/DATA

It is the same as `cdfsl launch local`. Add --help for the flags.
"""

from cdfsl_jax import command_line
from cdfsl_jax.commands import launch

if __name__ == "__main__":
    command_line.exit_after(lambda argv: launch.run(["local", *argv]))
