"""`NAME.sweep.json`, which a launcher leaves in its work directory: the row and the column of each run."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cdfsl_jax.engine.workdir import write_json
from cdfsl_jax.errors import InputError

FORMAT = 1
SUFFIX = ".sweep.json"


class Entry(NamedTuple):
    row: str
    data: str
    workdir: Path


def write_manifest(path: Path, entries: Iterable[Entry]) -> None:
    """Work directories are stored relative to the file, so that the whole folder can move."""
    runs = [entry._asdict() | {"workdir": entry.workdir.relative_to(path.parent).as_posix()} for entry in entries]
    write_json(path, {"format": FORMAT, "runs": runs})


def read_manifest(path: Path) -> list[Entry]:
    try:
        content = json.loads(path.read_bytes())
        if (version := int(content["format"])) <= FORMAT:
            return [Entry(str(run["row"]), str(run["data"]), path.parent / run["workdir"]) for run in content["runs"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Launch its sweep again, which writes it anew.") from error
    raise InputError(f"{path} has format {version}, from a newer cdfsl_jax. Upgrade to open it.")
