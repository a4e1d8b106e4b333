"""The complete description of a run."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from flax import traverse_util

from cdfsl_jax.data.episodes import EpisodeConfig
from cdfsl_jax.data.sources import DataConfig
from cdfsl_jax.errors import require, require_choice
from cdfsl_jax.methods.finetune import Finetune
from cdfsl_jax.methods.method import Recipe
from cdfsl_jax.methods.registry import find_recipe, recipe_name
from cdfsl_jax.models.loading import MAX_IMAGE_SIZE, ModelConfig, fastest_dtype
from cdfsl_jax.plugins import is_plugin


@dataclass(frozen=True)
class ExecutionConfig:
    """Changes speed and memory, and results only by rounding. 0 lets the engine choose."""

    devices: int = 0
    """How many of this machine's devices to use."""
    episodes_per_device: int = 0
    microbatch: int = 0
    """How many images of an episode pass through the backbone at once."""
    cache: bool = True
    """Whether frozen features are kept on disk."""

    def __post_init__(self) -> None:
        for key, value in asdict(self).items():
            require(value >= 0, f"execution.{key} must be 1 or more, or 0 to let the engine choose.")


@dataclass(frozen=True)
class PartnerConfig:
    """A second model, for a method that uses two. It has the first one's `dtype`."""

    name: str = ""
    image_size: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", str(self.name))  # Callers may pass a Path.
        require(0 <= self.image_size <= MAX_IMAGE_SIZE, f"partner.image_size must be from 0 to {MAX_IMAGE_SIZE}.")


@dataclass(frozen=True)
class Experiment:
    """The defaults are the protocol of the TIR paper, on EuroSAT at 5-shot."""

    method: Recipe = field(default_factory=Finetune)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    episodes: EpisodeConfig = field(default_factory=EpisodeConfig)
    seed: int = 0
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)
    partner: PartnerConfig = field(default_factory=PartnerConfig)

    def __post_init__(self) -> None:
        check_seed(self.seed)
        require(is_dataclass(self.method), "A method's recipe must be a dataclass, so that its options can be stored.")

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "Experiment":
        options = dict(settings.get("method", {}))
        recipe = from_settings(find_recipe(options.pop("name", "finetune")), options, "method.")
        return from_settings(cls, {**settings, "method": recipe})

    def to_dict(self) -> dict[str, Any]:
        """The config's keys."""
        settings = stored_settings(self)
        settings["method"] = {"name": recipe_name(self.method), **settings["method"]}
        if not self.partner.name:
            del settings["partner"]
        return settings

    def models(self) -> list[ModelConfig]:
        """The model, and the partner if there is one."""
        partner = self.partner
        return [
            self.model,
            *([ModelConfig(partner.name, partner.image_size, self.model.dtype)] if partner.name else []),
        ]


def with_dtype(experiment: Experiment, dtype: str | None = None) -> Experiment:
    """Settles `model.dtype=auto`: as the precision that a stored run has, or else as the faster one here."""
    if experiment.model.dtype != "auto":
        return experiment
    dtype = dtype or fastest_dtype(experiment.models(), names_plugin(experiment.to_dict()))
    return replace(experiment, model=replace(experiment.model, dtype=dtype))


def names_plugin(settings: dict[str, Any]) -> bool:
    """Whether a method, an intervention or a model is somebody else's code."""
    flat = traverse_util.flatten_dict(settings)
    return any(key[-1] in ("name", "sink") and key[0] != "data" and is_plugin(name) for key, name in flat.items())


def check_seed(seed: int) -> None:
    require(0 <= seed < 2**32, "seed must be from 0 to 4294967295.")


def from_settings(factory: Callable[..., Any], values: Mapping[str, Any], prefix: str = "") -> Any:
    """Calls `factory` with `values`, whose sections become the dataclasses that its parameters are annotated with."""
    known = [prefix + name for name in inspect.signature(factory).parameters]
    annotations = typing.get_type_hints(factory)
    arguments = {}
    for name, value in values.items():
        require_choice("A config key", prefix + name, known)
        section: Any = annotations.get(name)
        is_section = isinstance(value, Mapping) and is_dataclass(section)
        arguments[name] = from_settings(section, value, f"{prefix}{name}.") if is_section else value
    return factory(**arguments)


def stored_settings(description: Any) -> dict[str, Any]:
    """A dataclass's fields. Paths are absolute, so they mean the same from any working directory."""
    settings = asdict(description)
    for key in ("root", "table", "class_names"):
        settings["data"][key] = settings["data"][key] and _absolute(settings["data"][key])
    for model in (settings[key] for key in ("model", "partner") if key in settings):
        if model["name"] and Path(model["name"]).expanduser().is_dir():
            model["name"] = _absolute(model["name"])
    return settings


def deciding_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of `Experiment.to_dict` that decide an episode's result, under dotted keys."""
    flat = traverse_util.flatten_dict(settings, sep=".")
    return {key: value for key, value in flat.items() if key != "episodes.count" and not key.startswith("execution.")}


def default_settings(description: Any, prefix: str = "") -> dict[str, Any]:
    """The defaults of a dataclass and of those in it, under dotted keys: what a stored run without a key had."""
    defaults: dict[str, Any] = {}
    for one in fields(description):
        if is_dataclass(value := getattr(description, one.name)):
            defaults |= default_settings(value, f"{prefix}{one.name}.")
        elif one.default is not MISSING:
            defaults[prefix + one.name] = one.default
    return defaults


def differing_keys(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """Where two `deciding_settings` differ. Of two different methods, only the names are compared."""
    keys = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    if "method.name" in keys:
        return [key for key in keys if key == "method.name" or not key.startswith("method.")]
    return keys


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())
