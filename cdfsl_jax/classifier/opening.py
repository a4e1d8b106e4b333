"""Opens a saved classifier. This is apart from the estimator, so that a command need not import scikit-learn."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from cdfsl_jax.classifier import storage
from cdfsl_jax.classifier.images import PathLike
from cdfsl_jax.classifier.model import Arrays, Sizes, TaskModel
from cdfsl_jax.data.sources import DataConfig
from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.errors import abridge, require
from cdfsl_jax.models.loading import ModelConfig, load_backbone
from cdfsl_jax.plugins import is_plugin


class Opened(NamedTuple):
    task_model: TaskModel
    arrays: Arrays
    classes: np.ndarray
    checksums: list[str]


def open_classifier(folder: Path, model: PathLike, partner: PathLike, trust_plugins: bool) -> Opened:
    """Takes the arguments of `Classifier.load`."""
    description, arrays = storage.read(folder)
    try:
        settings, checksums = description["settings"], description["weights_sha256"]
        classes, names = np.array(description["classes"]), tuple(description["descriptions"])
        sizes, view = Sizes(description["labelled"], description["unlabelled"]), description["view"]
        flat = traverse_util.flatten_dict(settings)
        plugins = [name for key, name in flat.items() if key[-1] in ("name", "sink") and is_plugin(name)]
    except (KeyError, TypeError, AttributeError, AssertionError) as error:
        raise storage.damaged(folder) from error
    require(
        trust_plugins or not plugins,
        f"The classifier in {folder} would run the code {abridge(plugins)}. If you trust it, set trust_plugins.",
    )
    for role, name in (("model", model), ("partner", partner)):
        if name:
            require(role in settings, f"The classifier in {folder} has no {role}. Leave that out.")
            settings[role]["name"] = str(name)
    experiment = replace(Experiment.from_dict(settings), data=DataConfig(view=view))
    backbones = [
        _pinned_backbone(*arguments)
        for arguments in zip(("model", "partner"), experiment.models(), checksums, strict=False)
    ]
    task_model = TaskModel(experiment, backbones, names, sizes)
    shapes = {path: list(leaf.shape) for path, leaf in arrays.items()}
    if shapes != task_model.needed or not len(classes) == len(names) or len(backbones) != len(experiment.models()):
        raise storage.damaged(folder)
    return Opened(task_model, arrays, classes, checksums)


def _pinned_backbone(role: str, config: ModelConfig, checksum: str) -> Any:
    cure = f"Give the folder with the weights that it was fitted on as --{role}."
    is_absent = Path(config.name).is_absolute() and not Path(config.name).is_dir()
    require(not is_absent, f"The classifier's {role} {config.name} is not on this machine. {cure}")
    backbone = load_backbone(config)
    require(backbone.fingerprint() == checksum, f"{config.name} has other weights than the classifier's {role}. {cure}")
    return backbone
