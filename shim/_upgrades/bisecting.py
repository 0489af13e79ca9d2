"""`python -m shim bisect`: find the patches that a command needs, or those that break it."""

from __future__ import annotations

import bisect
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Sequence

from .._patches import TABLE
from .._patching.table import VARIABLE, Switches

_ONLY_WHAT_IT_CHECKS = "A patch against a wrong result shows only if the command checks results."
_FLAKY = "The command is flaky: it both passes and fails with {}={}"


def run(command: Sequence[str]) -> int:
    """Print the smallest setting with which the command passes. Return 1 if none is found."""
    attempt = functools.partial(_passes, command)
    passes = functools.cache(attempt)
    for setting in "off", "on":
        if passes(setting) != attempt(setting):
            print(_FLAKY.format(VARIABLE, setting))
            return 1
    if passes("off") == passes("on"):
        verb = "passes" if passes("on") else "fails"
        print(f"The command {verb} with the shim and without it. {_ONLY_WHAT_IT_CHECKS}")
        print("It has to `import shim`, or to begin with `python -m shim run`.")
        return 1
    needs_patches = passes("on")
    spell = _with_only if needs_patches else _without
    # A patch that comes earlier is preferred, so those go first that take the fewest along.
    sign = 1 if needs_patches else -1
    ids = sorted(TABLE.patches, key=lambda id: sign * len(_chosen_by(spell([id]))))
    found = _fewest(ids, lambda some: passes(spell(some)))
    if not attempt(spell(found)):
        print(_FLAKY.format(VARIABLE, spell(found)))
        return 1
    print("The command needs:" if needs_patches else "The command passes only without:")
    for patch in map(TABLE.patches.__getitem__, found):
        print(f"  {patch.id}: {patch.reason} {patch.upstream or ''}".rstrip())
    print(_ONLY_WHAT_IT_CHECKS)
    print(f"{VARIABLE}={spell(found)}")
    return 0


def _fewest(ids: list[str], is_enough: Callable[[list[str]], bool]) -> list[str]:
    """Return ids that are enough, and of which none can go. All of `ids` together are enough."""
    found: list[str] = []
    while ids and not is_enough(found):
        prefixes = [found + ids[: end + 1] for end in range(len(ids) - 1)]
        last = bisect.bisect_left(prefixes, True, key=is_enough)
        found.insert(0, ids[last])
        ids = ids[:last]
    return found


def _with_only(ids: Sequence[str]) -> str:
    return str(Switches(only=tuple(sorted(ids)))) if ids else "off"


def _without(ids: Sequence[str]) -> str:
    return str(Switches(without=tuple(sorted(ids))))


def _chosen_by(setting: str) -> list[str]:
    return [patch.id for patch in TABLE.chosen(Switches.parse(setting))]


def _passes(command: Sequence[str], setting: str) -> bool:
    count = 0 if setting == "off" else len(_chosen_by(setting))
    print(f"with {count} of {len(TABLE.patches)} patches: ", end="", file=sys.stderr, flush=True)
    done = subprocess.run(
        command,
        env=os.environ | {VARIABLE: setting},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    print("fails" if done.returncode else "passes", file=sys.stderr)
    return done.returncode == 0
