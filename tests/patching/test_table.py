"""The table of patches as a whole."""

import ast
import functools
import importlib
import inspect
import os
import re
import sys
import traceback

import pytest
import torch
from torch.utils import _pytree as pytree

import shim
from matrix.releases import RELEASES
from shim._patches import NEWEST_TESTED, TABLE
from shim._patching.changes import Add, Hook, release_of

from ..support import IREE, RELEASE, ROOT, module, slow, t

pytestmark = pytest.mark.each_release

PATCHES = list(TABLE.patches.values())
CHANGES = {x for patch in PATCHES for x in patch.changes_on(RELEASE, IREE) if x.mend}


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
    expected = ["applied" if each.is_for(RELEASE, IREE) else "not needed" for each in PATCHES]
    assert [patch.state for patch in shim.status().patches] == expected
    assert shim.status().support == "tested" or release_of(NEWEST_TESTED) < RELEASE


def test_a_target_has_at_most_one_lasting_wrapper_and_one_hook():
    for hooks in (True, False):  # a hook lies above the other, and only during a trace
        changes = [change for change in CHANGES if isinstance(change, Hook) == hooks]
        assert len({change.target for change in changes}) == len(changes)


def test_uninstall_restores_the_original_objects():
    patched = {
        change: each for change, each in targets().items() if not isinstance(change, Add | Hook)
    }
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


@functools.cache
def marks_of_each_test():
    paths = [x for x in (ROOT / "tests").rglob("test_*.py") if "mark.mends" in x.read_text()]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    found = []
    for file in map(importlib.import_module, names):
        shared = pytree.tree_leaves(getattr(file, "pytestmark", []))
        tests = [each for name, each in vars(file).items() if name.startswith("test_")]
        found += [[*shared, *getattr(each, "pytestmark", [])] for each in tests]
    return found


def runs_on(release, marks):
    """In the matrix, which runs the slow tests too."""
    skips = [x for x in marks if x.name in ("skip", "skipif", "xfail") and x.kwargs != slow.kwargs]
    return all(release in each.kwargs.get("releases", ()) for each in skips)


def marks_of_tests_for(patch):
    def is_for_it(mark):
        return mark.name == "mends" and mark.args[0] == patch.id

    return [marks for marks in marks_of_each_test() if any(map(is_for_it, marks))]


def is_slow(marks):
    return any(each.kwargs == slow.kwargs for each in marks)


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.id)
def test_every_patch_has_a_test_that_needs_it_and_runs(patch):
    tests = marks_of_tests_for(patch)
    releases = [release_of(each.torch) for each in RELEASES]
    assert any(runs_on(x, marks) for x in releases if x in patch.releases for marks in tests)


def test_every_patch_has_a_quick_test_unless_it_needs_a_new_process_or_a_cxx_compiler():
    only_slow = {patch.id for patch in PATCHES if all(map(is_slow, marks_of_tests_for(patch)))}
    assert only_slow == {"importer-dtype", "mlir-exit", "inductor-types"}


def test_each_folder_imports_only_from_those_above_it():
    manual = (ROOT / "docs/architecture.md").read_text()
    order = re.findall(r"^\| `(_[\w/]+?)(?:/|\.py)` \|", manual, re.M)

    def place(module):
        return max(at for at, room in enumerate(order) if f"{module}/".startswith(f"{room}/"))

    for path in (ROOT / "shim").rglob("*.py"):
        own = path.relative_to(ROOT / "shim").with_suffix("").as_posix()
        for _, source in names_imported_by(path) if own[:2] != "__" else ():
            assert source == "." or place(source) <= place(own), f"{own}: {source}"


def test_a_layer_names_no_higher_one():
    for at, layer in enumerate(TABLE.layers):
        higher = "|".join(list(TABLE.layers)[at + 1 :]) or "$^"
        files = [*(ROOT / f"shim/_{layer}").rglob("*.py"), ROOT / f"shim/_patches/{layer}.py"]
        for path in files:
            assert not re.search(rf"""(?<!self)[."']_({higher})\b[.:]""", path.read_text()), path


def test_each_patch_that_the_source_names_is_in_the_table():
    source = "".join(path.read_text() for path in (ROOT / "shim").rglob("*.py"))
    calls = r"(?:step|rule|spelling|is_in_force|hooked|made_by)\(\s*|patch="
    assert set(re.findall(rf'(?:{calls})"([a-z-]+)"', source)) <= TABLE.patches.keys()


def names_imported_by(path):
    """Each name that a file takes from the package, with its module, as `_sizes/check`."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    for node in nodes:
        if not (isinstance(node, ast.ImportFrom) and node.level):
            continue
        source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
        for each in node.names:
            if (source / f"{each.name}.py").exists():
                module = (source / each.name).relative_to(ROOT / "shim").as_posix()
                reads = (x for x in nodes if isinstance(x, ast.Attribute))
                yield from ((x.attr, module) for x in reads if ast.unparse(x.value) == each.name)
            else:
                yield each.name, source.relative_to(ROOT / "shim").as_posix()


def test_the_tools_take_from_the_core_just_what_the_manual_lists():
    table = (ROOT / "docs/architecture.md").read_text().partition("| The tools take")[2]
    listed = set(re.findall(r"`(\w+)`", table.partition("\n\n")[0]))
    tools = "_verify", "_ranks/link", "_iree"
    for_all = "_errors", "_progress", "_memory", "_patches", "_patching/changes", "_compat"
    files = [path for tool in tools for path in (ROOT / "shim" / tool).rglob("*.py")]
    taken = (each for path in files for each in names_imported_by(path))
    assert {name for name, module in taken if not module.startswith(tools + for_all)} == listed


def test_a_later_release_gets_the_patches_of_the_newest():
    newest = release_of(NEWEST_TESTED)
    for later in [(newest[0], newest[1] + 1), (newest[0] + 1, 0)]:
        assert all(
            each.changes_on(later, IREE) == each.changes_on(newest, IREE) for each in PATCHES
        )


def test_status_advises_passing_strict():
    is_strict = inspect.signature(torch.export.export).parameters["strict"].default
    assert f"export is {'' if is_strict else 'not '}strict by default" in str(shim.status())


def test_at_most_six_frames_of_a_traceback_are_the_shims(strict):
    model = module(lambda self, x: x @ x)
    with pytest.raises(Exception) as raised:  # noqa: PT011
        torch.export.export(model, (t(4, 3),), dynamic_shapes=({0: "n"},), strict=strict)
    files = [frame.filename for frame in traceback.extract_tb(raised.tb)]
    assert 0 < sum(file.startswith(os.path.dirname(shim.__file__)) for file in files) <= 6
