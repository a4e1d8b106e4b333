"""The `episodes*.jsonl` files: one line for each finished episode, appended by one process each."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cdfsl_jax.errors import InputError

Record = dict[str, Any]


def log_paths(directory: Path) -> list[Path]:
    return sorted(directory.glob("episodes*.jsonl"))


def read_episodes(workdir: str | os.PathLike[str]) -> Iterator[Record]:
    """Every finished episode once, in no particular order. A line that is still being written is left out."""
    seen = set()
    for path in log_paths(Path(workdir)):
        with path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                if not line.endswith(b"\n") or line.isspace():
                    continue
                try:
                    record = json.loads(line)
                    number = record["episode"]
                except (ValueError, KeyError, TypeError) as error:
                    raise InputError(
                        f"Line {line_number} of {path} is damaged. Delete it, and its episode will run again."
                    ) from error
                if number not in seen:
                    seen.add(number)
                    yield record


def append(path: Path, records: Sequence[Record]) -> None:
    with path.open("ab") as file:
        file.write("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records).encode())
        file.flush()
        os.fsync(file.fileno())


def drop_unfinished_line(path: Path) -> None:
    """Removes what a process left when it was killed in mid-write."""
    with path.open("r+b") as file:
        finished = sum(len(line) for line in file if line.endswith(b"\n"))
        if finished < file.tell():
            file.truncate(finished)
