"""Between config files, which are `ConfigDict`s, and the library's dataclasses."""

import inspect
import runpy
from collections.abc import Collection
from pathlib import Path

from ml_collections import ConfigDict

from cdfsl_jax.engine.experiment import Experiment, from_settings
from cdfsl_jax.engine.pretraining.settings import Pretraining
from cdfsl_jax.engine.protocol import default_experiment
from cdfsl_jax.errors import InputError, first_line, require, require_choice
from cdfsl_jax.methods.registry import find_recipe

__all__ = ["choose_preset", "defaults", "pretraining_defaults"]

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
    name, suffix, preset = argument.partition(".py:")
    path = _find_config(name + suffix.rstrip(":"))
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise InputError(f"{path} defines no get_config(). See configs/tir.py for an example.")
        require(not preset or inspect.signature(get_config).parameters, f"{path} has no presets. Leave out :{preset}.")
        config = get_config(preset) if preset else get_config()
    except InputError:
        raise
    except Exception as error:  # A config is the user's own program.
        raise InputError(f"{path} failed with {type(error).__name__}: {first_line(error)}. Correct it.") from error
    require(isinstance(config, ConfigDict), f"get_config() of {path} must return a ConfigDict.")
    return config


def to_experiment(config: ConfigDict) -> Experiment:
    return Experiment.from_dict(config.to_dict())


def to_pretraining(config: ConfigDict) -> Pretraining:
    return from_settings(Pretraining, config.to_dict())


def _find_config(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.parent in (Path(), Path("configs")) and (SHIPPED_CONFIGS / path.name).is_file():
        return SHIPPED_CONFIGS / path.name
    shipped = ", ".join(f"configs/{file.name}" for file in sorted(SHIPPED_CONFIGS.glob("*.py")))
    raise InputError(f"There is no config file {name}. Give a path, or one of {shipped}.")
