"""The real patches as a whole."""

import functools
import importlib
import inspect
import re
import sys

import pytest
from shim._patches import NEWEST_TESTED, PATCHES
from shim._patching.record import Add, release_of

import shim

from ..support import RELEASE, ROOT

CHANGES = [change for patch in PATCHES for change in patch.changes_on(RELEASE)]


def targets():
    found = {}
    for change in CHANGES:
        *parents, name = change.target.partition(":")[2].split(".")
        owner = functools.reduce(getattr, parents, importlib.import_module(change.module))
        found[change] = (
            inspect.getattr_static(owner, name, None) if parents else getattr(owner, name)
        )
    return found


def is_ours(value):
    code = getattr(value, "__code__", None)
    return "_patching" in getattr(code, "co_filename", "")


def test_every_patch_applies_where_it_is_needed():
    targets()
    expected = ["applied" if RELEASE in patch.releases else "not needed" for patch in PATCHES]
    assert [patch.state for patch in shim.status().patches] == expected
    assert shim.status().support == "tested" or release_of(NEWEST_TESTED) < RELEASE


def test_uninstall_restores_the_original_objects():
    patched = targets()
    with shim.disabled():
        stock = targets()
        modules = [
            each for name, each in list(sys.modules.items()) if name.startswith("torch.export")
        ]
        assert not any(
            is_ours(value)
            for each in modules
            for value in vars(each).values()
            if inspect.isfunction(value)
        )
    for change, wrapper in patched.items():
        if not isinstance(change, Add):
            assert is_ours(wrapper)
            assert inspect.unwrap(wrapper, stop=lambda each: not is_ours(each)) is stock[change]
            assert inspect.signature(wrapper) == inspect.signature(stock[change])
            assert wrapper.__doc__ == stock[change].__doc__


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.id)
def test_every_patch_has_a_test_that_needs_it(patch):
    text = "".join(path.read_text() for path in (ROOT / "tests" / "patches").glob("*.py"))
    assert patch.id in re.findall(r'mark\.mends\("(.+)"\)', text)


def test_a_later_release_gets_the_patches_of_the_newest():
    newest = release_of(NEWEST_TESTED)
    for later in [(newest[0], newest[1] + 1), (newest[0] + 1, 0)]:
        assert all(patch.changes_on(later) == patch.changes_on(newest) for patch in PATCHES)
