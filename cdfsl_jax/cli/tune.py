"""usage: cdfsl tune [local|slurm|tpu] SWEEP... [--data=DIR] [--workdir=DIR] [--dry_run] [--config.KEY=VALUE ...]

Runs every setting of a sweep's grid on validation episodes, and only the best one on test episodes.
Validation is a data set's own validation classes, or else the sweep's other data sets.

It takes all the flags of cdfsl launch, and runs on this machine unless told otherwise.
"""

from collections.abc import Sequence

from cdfsl_jax.cli import launch


def run(argv: Sequence[str]) -> None:
    launch.run(argv, usage=__doc__, tunes=True)
