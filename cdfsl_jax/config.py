"""Between config files, which are `ConfigDict`s, and the library's dataclasses."""

import inspect
import runpy
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from cdfsl_jax.engine.experiment import Experiment, from_settings
from cdfsl_jax.engine.pretraining.settings import Pretraining
from cdfsl_jax.engine.protocol import default_experiment
from cdfsl_jax.errors import InputError, first_line, require, require_choice
from cdfsl_jax.methods.registry import find_recipe
from cdfsl_jax.sweep import Sweep

__all__ = ["Sweep", "choose_preset", "defaults", "pretraining_defaults"]

_PACKAGE = Path(__file__).parent
# A wheel holds the configs inside the package; a checkout has them beside it.
SHIPPED_CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def defaults(method: str, *, demo: bool = False) -> ConfigDict:
    """Every key for a built-in method or `my_package.module:factory`, at the values of its paper's protocol.

    That is AWCoL's paper for `awcol`, and TIR's for any other method. `fast` has its own models.
    With `demo`, the model, data and episode count are those of the TIR demo.
    """
    config = ConfigDict(default_experiment(find_recipe(method)()).to_dict())
    if demo:
        config.model.name = "google/siglip2-base-patch16-224"
        config.model.image_size = 112
        config.data.name = "digits"
        config.episodes.count = 3
    return config


def pretraining_defaults() -> ConfigDict:
    """Every key of a pre-training, at the values that are the BSCD-FSL benchmark's convention."""
    return ConfigDict(Pretraining().to_dict())


def choose_preset(preset: str, presets: Collection[str]) -> str:
    """Returns the preset, or refuses it with the list of those that exist."""
    require_choice("The preset", preset, presets)
    return preset


def load_config(argument: str) -> ConfigDict:
    """Runs `get_config` of `FILE.py[:preset]`. A shipped config is found even where there is no checkout."""
    return _run_file(*find_file(argument), "get_config", ConfigDict, "configs/tir.py")


def load_sweep(argument: str) -> Sweep:
    return _run_file(*find_file(argument, "sweeps"), "get_sweep", Sweep, "configs/sweeps/tir_table5.py")


def find_file(argument: str, subfolder: str = "", beside: Path | None = None) -> tuple[Path, str]:
    """The path and the preset of `FILE.py[:preset]`: in the folder `beside`, in the working directory, or shipped."""
    name, suffix, preset = argument.partition(".py:")
    path, shipped = Path(name + suffix.rstrip(":")).expanduser(), SHIPPED_CONFIGS / subfolder
    places = [*([beside / path] if beside else []), path]
    if path.parent in (Path(), Path("configs", subfolder)):
        places.append(shipped / path.name)
    if found := next(filter(Path.is_file, places), None):
        return found, preset
    names = ", ".join(str(Path("configs", subfolder, file.name)) for file in sorted(shipped.glob("*.py")))
    raise InputError(f"There is no config file {path}. Give a path, or one of {names}.")


def to_experiment(config: ConfigDict) -> Experiment:
    return Experiment.from_dict(config.to_dict())


def to_pretraining(config: ConfigDict) -> Pretraining:
    return from_settings(Pretraining, config.to_dict())


def _run_file(path: Path, preset: str, name: str, kind: type, example: str) -> Any:
    try:
        function = runpy.run_path(str(path)).get(name)
        if function is None:
            raise InputError(f"{path} defines no {name}(). See {example} for an example.")
        require(not preset or inspect.signature(function).parameters, f"{path} has no presets. Leave out :{preset}.")
        result = function(preset) if preset else function()
    except InputError:
        raise
    except Exception as error:  # The file is the user's own program.
        raise InputError(f"{path} failed with {type(error).__name__}: {first_line(error)}. Correct it.") from error
    require(isinstance(result, kind), f"{name}() of {path} must return a {kind.__name__}.")
    return result
