"""usage: cdfsl COMMAND ...

  fit         make a classifier from a folder of examples
  predict     label images with such a classifier
  check-data  inspect a data set before a run
  analyze     measure attention sinks before and after fine-tuning
  launch      run a sweep locally, on Slurm or on a TPU VM
  report      turn runs into a table of methods by data sets

Add --help after a command for its options. Experiments run with: python -m cdfsl_jax.main
"""

import importlib
from collections.abc import Sequence

from cdfsl_jax import command_line
from cdfsl_jax.errors import require_choice

_COMMANDS = ("fit", "predict", "check-data", "analyze", "launch", "report")


def dispatch(argv: Sequence[str]) -> None:
    if not argv or argv[0] in ("-h", "--help"):
        print(__doc__)
        return
    require_choice("The command", argv[0], _COMMANDS)
    importlib.import_module(f"cdfsl_jax.commands.{argv[0].replace('-', '_')}").run(argv[1:])


def main() -> None:
    command_line.exit_after(dispatch)


if __name__ == "__main__":
    main()
