"""Writes files whole, reads versioned ones, and keeps users' text from being run by a spreadsheet."""

import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cdfsl_jax.core.errors import InputError, require

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

logger = logging.getLogger(__name__)


def read_versioned(path: Path, newest: int, if_damaged: str) -> dict[str, Any]:
    """A JSON object whose `format` is at most `newest`."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(if_damaged) from error
    require(version <= newest, f"{path} has format {version}, from a newer cdfsl_jax. Upgrade to open it.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, (json.dumps(content, indent=2) + "\n").encode())


def write_whole(path: Path, content: bytes | Iterable[bytes]) -> None:
    """A reader, or a crash, meets either the old file or the new one."""
    draft = path.with_name(f".{path.name}.tmp")
    with draft.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def keep_copy(path: Path) -> None:
    """Of a user's own file that is about to be replaced."""
    copies = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    shutil.copy2(path, copy := next(itertools.filterfalse(Path.exists, copies)))
    logger.warning("A copy of the file that was at %s is kept as %s.", path, copy)


def write_output(path: Path, content: bytes, marker: bytes) -> None:
    """`marker` tells the files that such a command wrote before, which need no copy."""
    if path.exists() and marker not in path.read_bytes():
        keep_copy(path)
    write_whole(path, content)


def output_path(name: str | os.PathLike[str], suffix: str, flag: str) -> Path:
    path = Path(name).expanduser()
    require(
        path.suffix.lower() == suffix and path.parent.is_dir() and not path.is_dir(),
        f"{flag} cannot be {path}. Name a {suffix} file in a folder that exists.",
    )
    return path


def as_text(value: str) -> str:
    return f"'{value}" if value.startswith(FORMULA_STARTS) else value
