"""Ends a command promptly when a scheduler asks, or when it has failed."""

import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

# Slurm allows 30 s by default, and so does a pre-empted cloud machine.
GRACE_SECONDS = 10


def exit_on_sigterm(grace: float = GRACE_SECONDS) -> None:
    """SIGTERM raises SystemExit, so that the command can tidy up. If it has not ended after `grace`, it is ended.

    Python runs a handler only between its own instructions, never during a compilation or a collective. The signal's
    number reaches the wake-up socket at once.
    """
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())

    def watch() -> None:
        while reader.recv(1)[0] != signal.SIGTERM:
            pass
        time.sleep(grace)
        os._exit(128 + signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def exit_now(status: int, message: str = "") -> NoReturn:
    """An orderly exit would wait for the devices' queued work, and for every other process of a distributed job."""
    try:
        if message:
            print(message, file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(status)
