"""Say what a long step is doing: on a terminal's stderr, and elsewhere in the log."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

log = logging.getLogger("shim")
_SECONDS_ON_A_TERMINAL = 1
_SECONDS_IN_A_LOG = 30


@contextmanager
def phase(doing: str) -> Iterator[None]:
    """Report, for as long as the block runs, what it is `doing` and for how long."""
    start = time.monotonic()
    done = threading.Event()
    is_terminal = bool(sys.stderr and sys.stderr.isatty())

    def report() -> None:
        line = ""
        while not done.wait(_SECONDS_ON_A_TERMINAL if is_terminal else _SECONDS_IN_A_LOG):
            line = f"shim: {doing}, {time.monotonic() - start:.0f} s"
            if is_terminal:
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
            else:
                log.info("%s", line)
        if line and is_terminal:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
        log.info("%s took %.1f s", doing, time.monotonic() - start)


@contextmanager
def shown() -> Iterator[None]:
    """Print the log to stderr, each line once, whatever handlers a library has added above it."""
    handler = logging.StreamHandler()
    with ExitStack() as undo:
        undo.callback(log.setLevel, log.level)
        undo.callback(setattr, log, "propagate", log.propagate)
        undo.callback(log.removeHandler, handler)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
        yield
