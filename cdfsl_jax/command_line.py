"""What the commands share: flags, logging and short error messages."""

import difflib
import gc
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from absl import flags
from flax import traverse_util
from ml_collections import ConfigDict
from PIL import Image

from cdfsl_jax.engine.layout import is_out_of_memory
from cdfsl_jax.engine.programs import keep_programs
from cdfsl_jax.errors import InputError, first_line, require
from cdfsl_jax.stopping import exit_now, exit_on_sigterm

_DEFINE_BY_TYPE: dict[type, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}
_KIND_BY_TYPE = {bool: "true or false", int: "a whole number", float: "a number"}
_OUT_OF_MEMORY = (
    "Error: out of memory. Lower --config.execution.microbatch or --config.model.image_size; "
    "in a pre-training, --config.training.episodes_per_step."
)


def new_flags() -> flags.FlagValues:
    """A command's own flags, apart from those that imported libraries register with absl."""
    values = flags.FlagValues()
    flags.DEFINE_bool("help", False, "Show this text.", short_name="h", flag_values=values)
    return values


def parse_flags(values: flags.FlagValues, argv: Sequence[str], *, known_only: bool = False) -> list[str]:
    """Returns the arguments that are not flags."""
    try:
        return values(["", *argv], known_only=known_only)[1:]
    except flags.UnrecognizedFlagError as error:
        raise InputError(unknown_flag(error.flagname, list(values))) from error
    except flags.IllegalFlagValueError as error:
        name, _, value = str(error).removeprefix("flag --").partition(": ")[0].partition("=")
        kind = _KIND_BY_TYPE.get(type(values[name].default)) if name in values else None
        raise InputError(f"--{name} must be {kind}, not {value!r}." if kind else f"{first_line(error)}.") from error
    except flags.Error as error:
        raise InputError(f"{first_line(error)}. See --help.") from error


def override_config(config: ConfigDict, values: flags.FlagValues, argv: Sequence[str]) -> list[str]:
    """Gives each key a flag `--config.KEY`, and applies those. Returns the arguments that are not flags."""
    keys = traverse_util.flatten_dict(config.to_dict(), sep=".")
    overridable = {key: value for key, value in keys.items() if type(value) in _DEFINE_BY_TYPE}
    for key, value in overridable.items():
        _DEFINE_BY_TYPE[type(value)](f"config.{key}", value, "", flag_values=values)
    arguments = parse_flags(values, argv)
    require(
        "method.name" not in overridable or values["config.method.name"].value == keys["method.name"],
        "method.name decides which keys exist, so a flag cannot change it. Use that method's config file.",
    )
    config.update_from_flattened_dict({key: values[f"config.{key}"].value for key in overridable})
    return arguments


def require_no_arguments(extra: Sequence[str]) -> None:
    require(not extra, f"Unexpected argument {' '.join(extra)!r}. Write flags as --config.KEY=VALUE.")


def config_flags(values: flags.FlagValues) -> list[str]:
    return [f"--{key}={values[key].value}" for key in values if key.startswith("config.")]


def start_up_quickly() -> None:
    """Settings of the whole process, which a command may change and a library may not."""
    keep_programs()
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Only profiles of a compiled program show these.
    gc.set_threshold(100_000)  # At Python's default, a fifth of the time of tracing goes into collecting garbage.
    # JAX inverts with SciPy's OpenBLAS, not yet loaded here, whose idle threads spin on the cores that XLA needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def exit_after(command: Callable[[Sequence[str]], None]) -> NoReturn:
    """Runs a command on this process's arguments. What the user can cure ends in a message, not a traceback."""
    _configure_logging()
    start_up_quickly()
    exit_on_sigterm()
    try:
        command(sys.argv[1:])
    except InputError as error:
        exit_now(1, f"Error: {error}")
    except OSError as error:
        exit_now(1, f"Error: {error}. Correct that, then run the same command again.")
    except KeyboardInterrupt:
        exit_now(128 + signal.SIGINT, "Interrupted. The same command goes on from here.")
    except SystemExit as stop:
        if stop.code != 128 + signal.SIGTERM:
            raise
        exit_now(128 + signal.SIGTERM, "Stopped. The same command goes on from here.")
    except Exception as error:
        exit_now(1, _OUT_OF_MEMORY if is_out_of_memory(error) else traceback.format_exc().rstrip())
    sys.exit(0)


def _configure_logging() -> None:
    # transformers warns that PyTorch is absent and that SigLIP2's config has wrong token ids. Neither matters here.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Images that are too large or have too many bands get a message of ours.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
    logger = logging.getLogger("cdfsl_jax")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def unknown_flag(name: str, names: list[str]) -> str:
    last_part = name.rpartition(".")[2]
    same_ending = [known for known in names if known.rpartition(".")[2] == last_part]
    closest = same_ending or difflib.get_close_matches(name, names, n=1, cutoff=0.75)
    hint = f" Did you mean {' or '.join(f'--{known}' for known in closest)}?" if closest else ""
    return f"There is no flag --{name}.{hint} Add --help to list them all."
