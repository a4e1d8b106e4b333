"""A saved classifier: `classifier.json`, and the safetensors file that it names by checksum."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from cdfsl_jax.classifier import version_1
from cdfsl_jax.classifier.images import PathLike
from cdfsl_jax.classifier.model import Arrays, Sizes, TaskModel
from cdfsl_jax.core.errors import InputError, abridge, require
from cdfsl_jax.core.files import read_versioned, write_json, write_whole
from cdfsl_jax.core.plugins import plugins_in
from cdfsl_jax.core.settings import with_stored_positions
from cdfsl_jax.data.reading import Reading
from cdfsl_jax.data.sources import DataConfig
from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.models.loading import ModelConfig, load_backbone

FORMAT = 2
DESCRIPTION = "classifier.json"
_OWN_FILES = re.compile(r"classifier\.json|arrays-[0-9a-f]{16}\.safetensors|\..*")


def check_destination(folder: Path, overwrite: bool) -> None:
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file. A classifier is saved as a folder.")
    require(
        overwrite or not (folder / DESCRIPTION).exists(),
        f"{folder} already holds a classifier. Choose another folder, or ask to overwrite it.",
    )
    is_ours = (folder / DESCRIPTION).exists() or all(_OWN_FILES.fullmatch(path.name) for path in folder.glob("*"))
    require(is_ours, f"{folder} holds other files. Choose a new or empty folder.")


def write(folder: Path, description: dict[str, Any], arrays: dict[str, np.ndarray], overwrite: bool) -> None:
    """The description is replaced last and at once, so a save that fails leaves the earlier classifier whole."""
    check_destination(folder, overwrite)
    content = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    checksum = hashlib.sha256(content).hexdigest()
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(_arrays_path(folder, checksum), content)
    write_json(folder / DESCRIPTION, {"format": FORMAT, **description, "arrays_sha256": checksum})
    for path in folder.glob("arrays-*.safetensors"):
        if path != _arrays_path(folder, checksum) and _OWN_FILES.fullmatch(path.name):
            path.unlink()


def read(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    path = folder / DESCRIPTION
    require(path.is_file(), f"{folder} holds no {DESCRIPTION}. Give the folder that a classifier was saved to.")
    description = read_versioned(path, FORMAT, damaged(folder))
    try:
        content = _arrays_path(folder, description["arrays_sha256"]).read_bytes()
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(damaged(folder)) from error
    require(hashlib.sha256(content).hexdigest() == description["arrays_sha256"], damaged(folder))
    return description, safetensors.numpy.load(content)


def damaged(folder: Path) -> str:
    return f"The classifier in {folder} is incomplete or damaged. Copy the whole folder again."


def _arrays_path(folder: Path, checksum: str) -> Path:
    return folder / f"arrays-{int(checksum[:16], 16):016x}.safetensors"


def open_classifier(
    folder: Path, model: PathLike, partner: PathLike, trust_plugins: bool
) -> tuple[TaskModel, Arrays, np.ndarray]:
    """Takes the arguments of `Classifier.load`, and spares a command the import of scikit-learn."""
    description, arrays = read(folder := folder.expanduser())
    try:
        settings, checksums = with_stored_positions(description["settings"]), description["weights_sha256"]
        classes, names = np.array(description["classes"]), tuple(description["descriptions"])
        sizes, view = Sizes(description["labelled"], description["unlabelled"]), description["view"]
        plugins, reading = plugins_in(settings), Reading.from_dict(description.get("reading"))
    except (KeyError, TypeError, AttributeError, AssertionError) as error:
        raise InputError(damaged(folder)) from error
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
    task_model = TaskModel(experiment, backbones, names, sizes, reading)
    arrays = version_1.migrate(arrays, task_model.stored) if description["format"] == 1 else arrays
    shapes = {name: list(array.shape) for name, array in arrays.items() if not name.startswith("unlabelled/")}
    is_whole = shapes == {name: shape for name, (_, shape, _) in task_model.stored.items()}
    require(is_whole and len(classes) == len(names) and len(backbones) == len(experiment.models()), damaged(folder))
    return task_model, arrays, classes


def _pinned_backbone(role: str, config: ModelConfig, checksum: str) -> Any:
    cure = f"Give the folder with the weights that it was fitted on as --{role}."
    is_absent = Path(config.name).is_absolute() and not Path(config.name).is_dir()
    require(not is_absent, f"The classifier's {role} {config.name} is not on this machine. {cure}")
    backbone = load_backbone(config)
    require(backbone.fingerprint() == checksum, f"{config.name} has other weights than the classifier's {role}. {cure}")
    return backbone
