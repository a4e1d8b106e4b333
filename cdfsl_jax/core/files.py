"""Writes files whole, reads versioned ones, and keeps users' text from being run by a spreadsheet."""

import json
import os
from pathlib import Path
from typing import Any

from cdfsl_jax.core.errors import InputError, require

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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


def write_whole(path: Path, content: bytes) -> None:
    """A reader, or a crash, meets either the old file or the new one."""
    draft = path.with_name(f".{path.name}.tmp")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def as_text(value: str) -> str:
    return f"'{value}" if value.startswith(FORMULA_STARTS) else value
