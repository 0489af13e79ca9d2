"""The module names by which a pickled `module()` of an earlier release finds its check of sizes."""

import sys

from ._calls.program import guard_node, standalone

__path__: list[str] = []  # so that Python takes this file for a package
sys.modules[f"{__name__}.guard_node"] = guard_node
sys.modules[f"{__name__}.standalone"] = standalone
