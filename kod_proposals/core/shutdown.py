"""Graceful shutdown: SIGINT and SIGTERM end a run between two frames, so that it can write its partial results."""

import multiprocessing
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopToken:
    """A request to stop. With `shared_directory`, worker processes receive it too, through a flag file there."""

    def __init__(self, shared_directory: Path | None = None) -> None:
        self.signal_number = 0  # 0 until this process receives a request.
        self._flag_path = shared_directory.absolute() / f".stop-{uuid.uuid4().hex}" if shared_directory else None

    def is_requested(self) -> bool:
        """Return whether this process, or one that shares the directory, has requested a stop."""
        return bool(self.signal_number or (self._flag_path and self._flag_path.exists()))

    def request(self, signal_number: int = signal.SIGINT, _frame: FrameType | None = None) -> None:
        """Request a stop. The signature is that of a signal handler."""
        self.signal_number = signal_number
        if self._flag_path:
            with suppress(OSError):  # The workers cannot write there either, and report that error.
                self._flag_path.parent.mkdir(parents=True, exist_ok=True)
                self._flag_path.touch()

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Treat SIGINT and SIGTERM as requests within the block. Remove the flag file on exit."""
        previous_handlers = {number: signal.signal(number, self.request) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
            if self._flag_path:
                self._flag_path.unlink(missing_ok=True)

    def install_worker_signal_handlers(self) -> None:
        """In a worker process, treat SIGINT and SIGTERM as requests. Elsewhere, do nothing.

        A terminal sends SIGINT to the workers too, and a worker that it terminated would break the entire pool.
        """
        if multiprocessing.parent_process() and threading.current_thread() is threading.main_thread():
            for signal_number in STOP_SIGNALS:
                signal.signal(signal_number, self._request_in_worker)

    def _request_in_worker(self, _signal_number: int, _frame: FrameType | None) -> None:
        self.signal_number = signal.SIGINT
