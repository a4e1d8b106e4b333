"""`python -m cdfsl_jax.main` is `cdfsl run`."""

from collections.abc import Sequence

from cdfsl_jax.cli import dispatch
from cdfsl_jax.cli.process import exit_after


def main(argv: Sequence[str]) -> None:
    dispatch(["run", *argv])


if __name__ == "__main__":
    exit_after(main)
