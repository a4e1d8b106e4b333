"""Reads a command's flags, among them one for each key of its config."""

import difflib
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags
from flax import traverse_util
from ml_collections import ConfigDict

from cdfsl_jax.core.errors import InputError, first_line, require

_DEFINE_BY_TYPE: dict[type, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}
_KIND_BY_TYPE = {bool: "true or false", int: "a whole number", float: "a number"}


class HelpShown(Exception):
    """Ends a command that has printed its help."""


def read_arguments(
    usage: str, argv: Sequence[str], load: Callable[[flags.FlagValues], ConfigDict] | None = None, /, **defaults: Any
) -> tuple[flags.FlagValues, list[str], ConfigDict]:
    """The flags that `defaults` names, the other words, and the config from `load` as `--config.KEY` changes it."""
    values = flags.FlagValues()  # Not the global ones, to which imported libraries add theirs.
    flags.DEFINE_bool("help", False, "", short_name="h", flag_values=values)
    for name, default in defaults.items():
        _DEFINE_BY_TYPE[type(default)](name, default, "", flag_values=values)
    parse_flags(values, argv, known_only=True)
    config = load(values) if load else ConfigDict()
    words = override_config(config, values, argv)
    if values.help:
        print(usage, *(f"--{key}={values[key].value}" for key in values if key.startswith("config.")), sep="\n")
        raise HelpShown
    return values, words, config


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


def unknown_flag(name: str, names: list[str]) -> str:
    last_part = name.rpartition(".")[2]
    same_ending = [known for known in names if known.rpartition(".")[2] == last_part]
    closest = same_ending or difflib.get_close_matches(name, names, n=1, cutoff=0.75)
    hint = f" Did you mean {' or '.join(f'--{known}' for known in closest)}?" if closest else ""
    return f"There is no flag --{name}.{hint} Add --help to list them all."
