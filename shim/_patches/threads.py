"""Let one thread trace at a time."""

from __future__ import annotations

import threading
from typing import Any

from ._types import Original

_tracing = threading.RLock()


def one_at_a_time(trace: Original, /, *args: Any, **kwargs: Any) -> Any:
    with _tracing:
        return trace(*args, **kwargs)
