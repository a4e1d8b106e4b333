"""One model's folder while it is trained: its lock, its description, its checkpoints and its curves."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import filelock
import jax

from cdfsl_jax.core.errors import InputError, first_line, require
from cdfsl_jax.core.files import write_json
from cdfsl_jax.core.settings import deciding_settings, default_settings, moved_keys, require_same_settings
from cdfsl_jax.data.reading import Reading
from cdfsl_jax.models import pretrained
from cdfsl_jax.training.settings import Pretraining
from cdfsl_jax.training.trainer import TrainingState

_KEPT_CHECKPOINTS = 2
_MAY_CHANGE = r"format|head\..*|steps|images|reading.*|training\.(models|checkpoint_every|validation_episodes)"


class CheckpointStore:
    """A checkpoint's number counts the steps behind it, which is also the position in the episode stream."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    @property
    def latest_step(self) -> int:
        return max(pretrained.saved_steps(self.folder), default=0)

    def restore(self, like: TrainingState) -> TrainingState:
        step = self.folder / str(self.latest_step)
        return TrainingState(*(pretrained.restore(step, item, shapes) for item, shapes in like._asdict().items()))

    def validation(self) -> dict[str, Any]:
        """Of the latest checkpoint."""
        path = self.folder / str(self.latest_step) / "validation" / "metadata"
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is missing or damaged. Delete that checkpoint and repeat the command.") from error

    def save(self, step: int, state: TrainingState, validation: dict[str, Any]) -> None:
        """Orbax writes under another name and renames last. Only then does it delete older checkpoints."""
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            max_to_keep=_KEPT_CHECKPOINTS,
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
            create=False,
            multiprocessing_options=pretrained.this_process_alone(),
        )
        on_host = jax.device_get(state)._asdict()
        arrays: dict[str, Any] = {item: ocp.args.StandardSave(tree) for item, tree in on_host.items()}
        try:
            with ocp.CheckpointManager(self.folder, options=options) as manager:
                # Orbax 0.11 would ask JAX's service for pre-emption, which our processes turn off.
                manager.reached_preemption = lambda step: False  # type: ignore[method-assign]
                manager.save(step, args=ocp.args.Composite(**arrays, validation=ocp.args.JsonSave(validation)))
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise InputError(
                f"Cannot save step {step} in {self.folder} ({first_line(error)[:120]}). Earlier checkpoints are kept. "
                "Free some space, then run the same command again."
            ) from error


@contextmanager
def claim(folder: Path, description: dict[str, Any], defaults: dict[str, Any]) -> Iterator[CheckpointStore]:
    """Refuses a folder that another process trains in, or that holds a model with other settings."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(
            f"Another process is training {folder}. Wait for it, or give each its own --shard=I/N."
        ) from error
    with lock:
        store = CheckpointStore(folder)
        if store.latest_step:
            require_same_settings(
                folder, _deciding(description), _deciding(pretrained.read_description(folder)), defaults
            )
            require(
                store.latest_step <= description["steps"],
                f"{folder} is already at step {store.latest_step}. Raise episodes.count, or choose another --workdir.",
            )
        write_json(folder / pretrained.DESCRIPTION, {"format": pretrained.FORMAT, **description})
        yield store


def stored_reading(folder: Path) -> Reading | None:
    """Of the model in this folder, if its training has begun."""
    has_begun = (folder / pretrained.DESCRIPTION).exists() and CheckpointStore(folder).latest_step
    return Reading.from_dict(pretrained.read_description(folder).get("reading")) if has_begun else None


def is_finished(folder: Path, settings: Pretraining) -> bool:
    """Refuses a model with other settings. If files have moved, its command must compare their fingerprints first."""
    if not (folder / pretrained.DESCRIPTION).exists() or not (step := CheckpointStore(folder).latest_step):
        return False
    ours, stored = _deciding(settings.to_dict()), pretrained.read_description(folder)
    theirs = {key: value for key, value in _deciding(stored).items() if key in ours}
    require_same_settings(folder, ours, theirs, default_settings(settings))
    return step == settings.steps == stored["steps"] and not moved_keys(ours, theirs)


def _deciding(description: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in deciding_settings(description).items() if not re.fullmatch(_MAY_CHANGE, key)}


@contextmanager
def open_curves(folder: Path, first_step: int) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yields a function that writes a step's values before it returns.

    `SummaryWriter` writes from a thread that its `flush` does not wait for, so a kill would leave gaps.
    """
    # These take half a second, which other commands should not wait for.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.summary import scalar

    def write(step: int, values: dict[str, float]) -> None:
        for tag, value in values.items():
            writer.write_event(Event(wall_time=time.time(), step=step, summary=scalar(tag, value)))
        writer.flush()

    folder.mkdir(exist_ok=True)
    with closing(EventsWriter(str(folder / "events"))) as writer:
        # This hides what an interrupted command wrote after its last checkpoint.
        writer.write_event(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))
        yield write
