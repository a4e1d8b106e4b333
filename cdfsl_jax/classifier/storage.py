"""A saved classifier: `classifier.json`, and the safetensors files that it names by checksum."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from cdfsl_jax.classifier import version_1
from cdfsl_jax.classifier.examples import Examples
from cdfsl_jax.classifier.images import PathLike
from cdfsl_jax.classifier.learned import Learned
from cdfsl_jax.classifier.model import ROLES, Arrays, Sizes, TaskModel
from cdfsl_jax.core.errors import InputError, abridge, require
from cdfsl_jax.core.files import read_versioned, write_json, write_whole
from cdfsl_jax.core.plugins import plugins_in
from cdfsl_jax.core.settings import with_stored_positions
from cdfsl_jax.data.reading import Reading
from cdfsl_jax.data.sources import DataConfig
from cdfsl_jax.engine.experiment import Experiment

FORMAT = 2
DESCRIPTION = "classifier.json"
_STORED_KEYS = ("method", *ROLES, "seed", "execution")
_OWN_FILES = re.compile(r"classifier\.json|(arrays|examples)-[0-9a-f]{16}\.safetensors|\..*")


def check_destination(folder: Path, overwrite: bool) -> None:
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file. A classifier is saved as a folder.")
    require(
        overwrite or not (folder / DESCRIPTION).exists(),
        f"{folder} already holds a classifier. Choose another folder, or ask to overwrite it.",
    )
    is_ours = (folder / DESCRIPTION).exists() or all(_OWN_FILES.fullmatch(path.name) for path in folder.glob("*"))
    require(is_ours, f"{folder} holds other files. Choose a new or empty folder.")


def save(learned: Learned, folder: Path, overwrite: bool) -> None:
    """The description is replaced last and at once, so a save that fails leaves the earlier classifier whole."""
    check_destination(folder, overwrite)
    model, settings = learned.model, learned.model.pinned_experiment.to_dict()
    # The microbatch decides the rounding. The number of devices may not suit another machine.
    settings["execution"] = {"microbatch": settings["execution"]["microbatch"]}
    description = {
        "format": FORMAT,
        "classes": learned.classes.tolist(),
        "descriptions": model.class_names,
        **model.sizes._asdict(),
        "settings": {key: settings[key] for key in _STORED_KEYS if key in settings},
        "view": model.experiment.data.view,
        "reading": model.reading.to_dict(),
        "weights_sha256": model.checksums,
    }
    folder.mkdir(parents=True, exist_ok=True)
    parts, written = {"arrays": learned.arrays}, []
    for part, arrays in (parts | ({"examples": learned.examples.to_arrays()} if learned.examples else {})).items():
        content = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
        description[f"{part}_sha256"] = hashlib.sha256(content).hexdigest()
        written.append(_path(folder, description, part))
        write_whole(written[-1], content)
    write_json(folder / DESCRIPTION, description)
    for path in folder.glob("*.safetensors"):
        if path not in written and _OWN_FILES.fullmatch(path.name):
            path.unlink()


def describe(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    require(path.is_file(), f"{folder} holds no {DESCRIPTION}. Give the folder that a classifier was saved to.")
    return read_versioned(path, FORMAT, _damaged(folder))


def open_classifier(
    folder: PathLike, model: PathLike = "", partner: PathLike = "", trust_plugins: bool = False, examples: bool = True
) -> Learned:
    """Takes the arguments of `Classifier.load`. Prediction alone needs no `examples`."""
    description = describe(folder := Path(folder).expanduser())
    try:
        arrays = _read(folder, description, "arrays")
        has_examples = examples and "examples_sha256" in description and _path(folder, description, "examples").exists()
        remembered = Examples.from_arrays(_read(folder, description, "examples")) if has_examples else None
        settings, checksums = with_stored_positions(description["settings"]), description["weights_sha256"]
        classes, names = np.array(description["classes"]), tuple(description["descriptions"])
        sizes, view = Sizes(description["labelled"], description["unlabelled"]), description["view"]
        plugins, reading = plugins_in(settings), Reading.from_dict(description.get("reading"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, AssertionError) as error:
        raise InputError(_damaged(folder)) from error
    require(
        trust_plugins or not plugins,
        f"The classifier in {folder} would run the code {abridge(plugins)}. If you trust it, set trust_plugins.",
    )
    for role, name in zip(ROLES, (model, partner), strict=True):
        if name:
            require(role in settings, f"The classifier in {folder} has no {role}. Leave that out.")
            settings[role]["name"] = str(name)
    experiment = replace(Experiment.from_dict(settings), data=DataConfig(view=view))
    require(len(classes) == len(names) and len(checksums) == len(experiment.models()), _damaged(folder))
    task_model = TaskModel.reopen(experiment, checksums, names, sizes, reading)
    arrays = version_1.migrate(arrays, task_model.stored) if description["format"] == 1 else arrays
    shapes = {name: list(array.shape) for name, array in arrays.items() if not name.startswith("unlabelled/")}
    require(shapes == {name: shape for name, (_, shape, _) in task_model.stored.items()}, _damaged(folder))
    return Learned(task_model, arrays, classes, remembered)


def _read(folder: Path, description: dict[str, Any], part: str) -> Arrays:
    content = _path(folder, description, part).read_bytes()
    require(hashlib.sha256(content).hexdigest() == description[f"{part}_sha256"], _damaged(folder))
    return safetensors.numpy.load(content)


def _path(folder: Path, description: dict[str, Any], part: str) -> Path:
    return folder / f"{part}-{int(description[f'{part}_sha256'][:16], 16):016x}.safetensors"


def _damaged(folder: Path) -> str:
    return f"The classifier in {folder} is incomplete or damaged. Copy the whole folder again."
