"""The table of faults as a whole."""

import functools
import importlib
import inspect
import os
import re
import sys
import traceback

import pytest
import torch

import shim
from shim._hook.changes import Add, release_of
from shim._patches import NEWEST_TESTED, PATCHES

from ..support import RELEASE, ROOT, module, t

CHANGES = {change for patch in PATCHES for change in patch.changes_on(RELEASE)}


def targets():
    found = {}
    for change in CHANGES:
        *parents, name = change.target.partition(":")[2].split(".")
        owner = functools.reduce(getattr, parents, importlib.import_module(change.module))
        found[change] = inspect.getattr_static(owner, name, None)
    return found


def is_ours(value):
    return inspect.isfunction(value) and value.__code__.co_filename.endswith("swap.py")


def test_every_patch_applies_where_it_is_needed():
    targets()
    expected = ["applied" if RELEASE in patch.releases else "not needed" for patch in PATCHES]
    assert [patch.state for patch in shim.status().patches] == expected
    assert shim.status().support == "tested" or release_of(NEWEST_TESTED) < RELEASE


def test_no_target_has_two_mends():
    assert len({change.target for change in CHANGES}) == len(CHANGES)


def test_uninstall_restores_the_original_objects():
    patched = {change: each for change, each in targets().items() if not isinstance(change, Add)}
    assert all(map(is_ours, patched.values()))
    seen = {change: (inspect.signature(each), each.__doc__) for change, each in patched.items()}
    with shim.disabled():
        stock = targets()
        loaded = [each for name, each in sys.modules.copy().items() if "torch.export" in name]
        assert not any(is_ours(value) for each in loaded for value in vars(each).values())
        assert not any(map(is_ours, stock.values()))
        assert seen == {
            each: (inspect.signature(stock[each]), stock[each].__doc__) for each in seen
        }


@pytest.mark.parametrize("fault", PATCHES, ids=lambda patch: patch.id)
def test_every_patch_has_a_test_that_needs_it(patch):
    text = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert patch.id in re.findall(r'mark\.mends\(\s*"(.+?)"', text)


def test_a_later_release_gets_the_patches_of_the_newest():
    newest = release_of(NEWEST_TESTED)
    for later in [(newest[0], newest[1] + 1), (newest[0] + 1, 0)]:
        assert all(patch.changes_on(later) == patch.changes_on(newest) for patch in PATCHES)


def test_status_advises_passing_strict():
    is_strict = inspect.signature(torch.export.export).parameters["strict"].default
    assert f"export is {'' if is_strict else 'not '}strict by default" in str(shim.status())


def test_at_most_six_frames_of_a_traceback_are_the_shims(strict):
    model = module(lambda self, x: x @ x)
    with pytest.raises(Exception) as raised:  # noqa: PT011
        torch.export.export(model, (t(4, 3),), dynamic_shapes=({0: "n"},), strict=strict)
    files = [frame.filename for frame in traceback.extract_tb(raised.tb)]
    assert 0 < sum(file.startswith(os.path.dirname(shim.__file__)) for file in files) <= 6
