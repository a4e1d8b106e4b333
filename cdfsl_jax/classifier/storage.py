"""A saved classifier: `classifier.json`, and the safetensors file that it names by checksum."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from cdfsl_jax.engine.workdir import write_json, write_whole
from cdfsl_jax.errors import InputError, require

FORMAT = 1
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
    try:
        description = json.loads(path.read_bytes())
        version = int(description["format"])
        require(version <= FORMAT, f"{folder} has format {version}, from a newer cdfsl_jax. Upgrade to open it.")
        content = _arrays_path(folder, description["arrays_sha256"]).read_bytes()
        if hashlib.sha256(content).hexdigest() != description["arrays_sha256"]:
            raise ValueError("checksum")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(folder) from error
    return description, safetensors.numpy.load(content)


def damaged(folder: Path) -> InputError:
    return InputError(f"The classifier in {folder} is incomplete or damaged. Copy the whole folder again.")


def _arrays_path(folder: Path, checksum: str) -> Path:
    return folder / f"arrays-{int(checksum[:16], 16):016x}.safetensors"
