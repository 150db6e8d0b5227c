"""Ending a run from outside its loop: on a signal, and on a stall."""

import contextlib
import faulthandler
import math
import os
import signal
import threading
import time
from collections.abc import Iterator

_STDERR = 2  # written to directly, since the stalled thread may hold the lock of sys.stderr
_POLL_SECONDS = 0.25
_LINGER_SECONDS = 1.0


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that gains each signal to stop, so that the loop can do so between two steps."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    previous = {each: signal.signal(each, lambda number, _frame: received.append(number)) for each in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Watchdog:
    """Writes every thread's stack and ends the process, once `timeout` seconds pass without `progress`."""

    def __init__(self, timeout: float | None, rank: int) -> None:
        self._timeout = timeout or math.inf
        self._rank = rank
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def progress(self, extra_seconds: float = 0.0) -> None:
        self._deadline = time.monotonic() + self._timeout + extra_seconds

    def __enter__(self) -> None:
        self.progress()
        self._thread.start()

    def __exit__(self, *_error: object) -> None:
        self._finished.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> None:
        while (left := self._deadline - time.monotonic()) > 0:
            if left < threading.TIMEOUT_MAX / 2:
                # A hang that holds the GIL stops this thread too. faulthandler's own timer needs no GIL.
                faulthandler.dump_traceback_later(left + 3 * _LINGER_SECONDS, exit=True, file=_STDERR)
            if self._finished.wait(_POLL_SECONDS):
                return
        faulthandler.dump_traceback(_STDERR)
        line = (
            f"fusedrnn: worker {self._rank} stalled, with no progress for {self._timeout:g} seconds "
            "(--stall-timeout). Its stacks are above; --resume goes on from the last checkpoint\n"
        )
        os.write(_STDERR, line.encode())
        time.sleep(_LINGER_SECONDS)  # our exit would end the other workers before they wrote their stacks
        os._exit(1)
