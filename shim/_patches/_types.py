from collections.abc import Callable
from typing import Any

# What a mend wraps. Its signature differs between releases, so a mend forwards the rest.
Original = Callable[..., Any]
