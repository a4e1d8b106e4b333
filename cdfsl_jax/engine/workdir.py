"""A run's directory: who may write to it, and its `config.json` and `results.json`."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from cdfsl_jax.engine import episode_log
from cdfsl_jax.engine.experiment import Experiment, deciding_settings, default_settings, differing_keys
from cdfsl_jax.errors import InputError, require

FORMAT = 1
_BOOKKEEPING = ("format", "inputs", "environments")
_OTHER_WORKDIR = "Choose another --workdir"


@dataclass(frozen=True)
class Shard:
    """Runs the episodes whose number leaves the remainder `index` when divided by `count`."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        require(0 <= self.index < self.count, f"There is no shard {self.index}/{self.count}. Shards count from 0.")

    @classmethod
    def parse(cls, text: str, flag: str = "--shard") -> "Shard":
        match = re.fullmatch(r"(\d+)/(\d+)", text)
        if not match:
            raise InputError(f"{flag} cannot be {text!r}. Write I/N, such as 0/4 for the first of four.")
        return cls(int(match[1]), int(match[2]))

    def part(self, inner: "Shard") -> "Shard":
        """That shard of this shard."""
        return Shard(self.index + self.count * inner.index, self.count * inner.count)

    def of(self, total: int) -> range:
        return range(self.index, total, self.count)

    @property
    def log_name(self) -> str:
        return "episodes.jsonl" if self.count == 1 else f"episodes-{self.index}-of-{self.count}.jsonl"


def default_workdir(experiment: Experiment) -> Path:
    """The same for any two experiments that may share a directory, so that repeating a command resumes it."""
    settings, defaults = deciding_settings(experiment.to_dict()), default_settings(experiment)
    # Keys at their defaults are left out, so that a key added later does not move the directory.
    changed = {key: value for key, value in settings.items() if key not in defaults or defaults[key] != value}
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]
    sink = settings.get("method.sink", "none")
    method = settings["method.name"].rpartition(":")[2] if sink == "none" else sink
    name = f"{method}-{experiment.data.name}-{experiment.episodes.way}way{experiment.episodes.shot}shot-{digest}"
    return Path("runs") / re.sub(r"[^\w.-]+", "_", name)


class Workdir:
    def __init__(self, path: Path, experiment: Experiment) -> None:
        require(path.is_dir() or not path.exists(), f"{path} is a file. {_OTHER_WORKDIR}.")
        self.path = path
        self._settings = json.loads(json.dumps(experiment.to_dict()))  # As it will be read back: tuples are lists.
        self._defaults = json.loads(json.dumps(default_settings(experiment)))

    def stored_config(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """The `config.json` of the run that is here, if any. Refuses one with other settings or other `inputs`."""
        has_results = episode_log.log_paths(self.path) or (self.path / "results.json").exists()
        path = self.path / "config.json"
        if not path.exists():
            require(not has_results, f"{self.path} holds results but no config.json. {_OTHER_WORKDIR}.")
            return None
        stored = read_config(self.path)
        require_same_settings(self.path, deciding_settings(self._settings), settings_in(stored), self._defaults)
        for name, mark, what in (
            ("data", "fingerprint", "images or classes"),
            ("weights", "sha256", "model's weights"),
            ("partner", "sha256", "partner's weights"),
        ):
            require(
                name not in inputs or inputs[name][mark] == stored["inputs"][name][mark],
                f"The {what} have changed since the run in {self.path} began. {_OTHER_WORKDIR}, or restore them.",
            )
        return stored

    @contextmanager
    def claim(self, shard: Shard, inputs: dict[str, Any], environment: dict[str, Any] | None) -> Iterator[Path]:
        """Records the config, and yields the log that this process alone appends to."""
        (self.path / ".locks").mkdir(parents=True, exist_ok=True)
        own_lock = self._lock(shard.log_name)
        with self._lock("directory"):
            stored = self.stored_config(inputs) or {}
            environments = stored.get("environments", [])
            if environment:
                require(
                    stored_dtype(stored) in (None, environment["dtype"]),
                    f"Another process has begun {self.path} in {stored_dtype(stored)}. Repeat the command to join it.",
                )
                environments = [*(earlier for earlier in environments if earlier != environment), environment]
            for log in episode_log.log_paths(self.path):
                with suppress(filelock.Timeout), self._lock(log.name).acquire(blocking=False):
                    episode_log.drop_unfinished_line(log)
            try:
                own_lock.acquire(blocking=False)
            except filelock.Timeout as error:
                raise InputError(
                    f"Another process is writing {self.path / shard.log_name}. "
                    "Wait for it, or give each process its own --shard=I/N."
                ) from error
            config = {"format": FORMAT, **self._settings, "inputs": inputs, "environments": environments}
            write_json(self.path / "config.json", config)
        try:
            yield self.path / shard.log_name
        finally:
            own_lock.release()

    def update_results(self, summarize: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Summarises under the lock, so that of several shards the last to write has seen the most episodes."""
        with self._lock("directory"):
            results = summarize()
            if results["episodes"]:
                write_json(self.path / "results.json", results)
            else:  # One that is here describes episodes that have since been deleted.
                (self.path / "results.json").unlink(missing_ok=True)
        return results

    def _lock(self, name: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self.path / ".locks" / name)


def stored_dtype(config: dict[str, Any]) -> str | None:
    """The precision of the run that a `config.json` describes."""
    return config["environments"][-1]["dtype"] if config.get("environments") else None


def settings_in(config: dict[str, Any]) -> dict[str, Any]:
    """The `deciding_settings` of a `config.json`."""
    return deciding_settings({key: value for key, value in config.items() if key not in _BOOKKEEPING})


def require_same_settings(
    directory: Path, ours: dict[str, Any], theirs: dict[str, Any], defaults: dict[str, Any]
) -> None:
    theirs = {key: defaults[key] for key in ours.keys() & defaults.keys()} | theirs
    keys = differing_keys(ours, theirs)
    differences = ", ".join(f"{key} ({theirs.get(key)!r} there, {ours.get(key)!r} now)" for key in keys)
    require(not keys, f"{directory} holds a run that differs in {differences}. {_OTHER_WORKDIR}.")


def read_config(directory: Path) -> dict[str, Any]:
    path = directory / "config.json"
    try:
        config = json.loads(path.read_bytes())
        version = int(config["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the config of a cdfsl_jax run. {_OTHER_WORKDIR}.") from error
    require(version <= FORMAT, f"{directory} has format {version}, from a newer cdfsl_jax. Upgrade to open it.")
    return config


def read_results(directory: Path) -> dict[str, Any] | None:
    """None if the file is absent or damaged. Any command on the directory writes it again from the episodes."""
    try:
        return json.loads((directory / "results.json").read_bytes())
    except (OSError, ValueError):
        return None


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
