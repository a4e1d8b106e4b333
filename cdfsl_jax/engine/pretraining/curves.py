"""Training curves for TensorBoard."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path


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
