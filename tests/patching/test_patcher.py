"""The patching machinery, on a package of the test's own."""

import functools
import importlib
import itertools
import sys
import threading
import types
from pathlib import Path

import pytest

from shim._patching.changes import Add, Patch, Redirect, Releases, Wrap, release_of
from shim._patching.patcher import Patcher
from shim._patching.status import report, support_of
from shim._patching.swap import swap
from shim._patching.table import Layer, Table

EVERY = Releases("2.3")
NUMBERS = itertools.count()
CORE = """
def greet(name):
    return name
class Base:
    def size(self):
        return 1
class Child(Base):
    pass
"""
FILES = {
    "__init__": "",
    "core": CORE,
    "sibling": "from .core import greet",
    "mends": "def shout(original, *args): return original(*args) * 2\nVALUE = 7",
}


class OneLayer(Table):
    def __init__(self, patches):
        super().__init__([Layer("all")], "")
        self._module = lambda _: types.SimpleNamespace(PATCHES=patches, READS=())


class Library:
    def __init__(self, name):
        self.name = name

    def load(self, module="core"):
        return importlib.import_module(f"{self.name}.{module}")

    def patch(self, *targets, releases=EVERY):
        changes = tuple(Wrap(f"{self.name}.core:{target}", "mends:shout") for target in targets)
        return Patch("+".join(targets), releases, "a reason", changes)

    def install(self, *patches, supported=EVERY):
        patcher = Patcher(OneLayer(patches or [self.patch("greet")]), supported, self.name, "2.16")
        patcher.install()
        return patcher


@pytest.fixture
def library(tmp_path, monkeypatch):
    name = f"library{next(NUMBERS)}"
    (tmp_path / name).mkdir()
    for module, text in FILES.items():
        (tmp_path / name / f"{module}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    return Library(name)


def states(patcher):
    return [patch.state for patch in report(patcher, {}, "1.0").patches]


def test_a_patch_waits_for_its_module(library):
    patcher = library.install(
        library.patch("greet"), library.patch("Base.size", releases=Releases("1.0", "1.1"))
    )
    assert f"{library.name}.core" not in sys.modules
    assert states(patcher) == ["waiting", "not needed"]
    assert library.load().greet("a") == "aa"
    assert library.load().Base().size() == 1
    assert states(patcher) == ["applied", "not needed"]


def test_install_is_idempotent_and_uninstall_restores_every_binding(library):
    original = library.load().greet
    patcher = library.install()
    patcher.install()
    assert library.load("sibling").greet("a") == "aa"
    patcher.uninstall()
    assert library.load().greet is original
    assert library.load("sibling").greet is original


def test_disabled_nests_and_survives_an_error(library):
    patcher = library.install()
    with pytest.raises(KeyError), patcher.disabled():  # noqa: PT012
        with patcher.disabled():
            pass
        assert library.load().greet("a") == "a"
        raise KeyError
    assert library.load().greet("a") == "aa"


def test_inherited_and_added_attributes_are_removed_again(library):
    core = library.load()
    added = Patch("add", EVERY, "", (Add(f"{library.name}.core:Base.value", "mends:VALUE"),))
    patcher = library.install(library.patch("Child.size"), added)
    assert (core.Child().size(), core.Base().size(), core.Base.value) == (2, 1, 7)
    patcher.uninstall()
    assert "size" not in vars(core.Child)
    assert not hasattr(core.Base, "value")


def test_a_redirect_reaches_a_name_that_was_imported_earlier(library):
    greet = library.load().greet
    code, change = greet.__code__, Redirect(f"{library.name}.core:greet", "mends:shout")
    patcher = library.install(Patch("redirect", EVERY, "", (change,)))
    assert greet("a") == "aa"
    patcher.uninstall()
    assert (greet("a"), greet.__code__, vars(greet)) == ("a", code, {})


def test_a_target_that_another_thread_is_still_importing(library, tmp_path):
    pause = "import time\nfrom . import started\nstarted.set()\ntime.sleep(0.3)"
    (tmp_path / library.name / "core.py").write_text(pause + CORE)
    started = importlib.import_module(library.name).started = threading.Event()
    importer = threading.Thread(target=library.load)
    importer.start()
    started.wait()
    patcher = library.install()
    importer.join()
    assert (states(patcher), library.load().greet("a")) == (["applied"], "aa")


def exclaiming(function):
    return functools.wraps(function)(lambda name: function(name) + "!")


def test_another_wrapper_below_ours(library):
    core = library.load()
    core.greet = theirs = exclaiming(core.greet)
    patcher = library.install()
    assert core.greet("a") == "a!a!"
    patcher.uninstall()
    assert core.greet is theirs


def test_another_wrapper_above_ours(library):
    core, patcher = library.load(), library.install()
    core.greet = theirs = exclaiming(core.greet)
    patcher.uninstall()
    assert core.greet is theirs
    assert core.greet("a") == "a!"
    patcher.install()
    assert core.greet("a") == "a!a!"
    patcher.uninstall()
    assert core.greet is theirs


@pytest.mark.parametrize("order", [1, -1])
def test_two_patchers_undo_in_either_order(library, order):
    original = library.load().greet
    for patcher in [library.install(), library.install()][::order]:
        patcher.uninstall()
    assert library.load().greet is original


def test_a_patch_whose_target_has_moved_is_skipped_whole(library, caplog):
    patcher = library.install(library.patch("greet", "gone"), library.patch("Base.size"))
    core = library.load()
    with patcher.disabled():
        pass
    assert (core.greet("a"), core.Base().size()) == ("a", 2)
    assert states(patcher) == ["failed", "applied"]
    assert [(each.name, each.levelname) for each in caplog.records] == [("shim", "WARNING")]
    assert "core:gone" in caplog.text


def test_a_patch_whose_module_has_moved_is_skipped_whole(library, caplog):
    moved = Wrap(f"{library.name}.elsewhere:greet", "mends:shout")
    patch = Patch("moved", EVERY, "", (*library.patch("greet").changes, moved))
    patcher = library.install(patch)
    assert library.load().greet("a") == "a"
    assert states(patcher) == ["failed"]
    assert len(caplog.records) == 1


def test_a_torch_below_the_supported_releases_is_left_alone(library, caplog):
    library.install(supported=Releases("99.0"))
    assert library.load().greet("a") == "a"
    assert len(caplog.records) == 1
    assert "shim supports torch 99.0+ and leaves torch" in caplog.text


@pytest.mark.parametrize(
    "version",
    [
        "2.5.0",
        "2.5.1+cpu",
        "2.5.0a0+872d972e41.nv24.08",
        "2.5.0.dev20240801+cu121",
        "2.5.1+rocm6.2.git_x",
        "2.5.0rc1",
    ],
)
def test_nightly_and_vendor_versions(version):
    assert release_of(version) in Releases("2.5", "2.5")
    assert release_of(version) not in Releases("2.6")


@pytest.mark.parametrize(
    ("version", "support"),
    [
        ("2.2.2", "unsupported"),
        ("2.10.0", "tested"),
        ("2.17.0.dev20270101", "untested"),
        ("3.0.0", "untested"),
        ("unknown", "unsupported"),
        (None, "not installed"),
    ],
)
def test_support(version, support):
    assert support_of(version, Patcher(OneLayer([]), EVERY, "", "2.16")) == support


def test_a_module_that_takes_the_place_of_an_unloaded_one_is_patched(library):
    shout = library.load("mends").shout
    sys.modules[f"{library.name}.unloaded"] = library.load()
    change = library.patch("greet").changes[0]
    swap(change, shout)()

    del sys.modules[f"{library.name}.unloaded"]
    sibling = library.load("sibling")
    swap(change, shout)
    assert sibling.greet("a") == "aa"


def test_a_mend_may_import_the_target_of_another_patch(library):
    folder = Path(importlib.import_module(library.name).__path__[0])
    (folder / "other.py").write_text("def wave(): return 'w'\n")
    (folder / "late.py").write_text("from . import other\nfrom .mends import shout\n")
    importlib.invalidate_caches()
    targets = f"{library.name}.core:greet", f"{library.name}.other:wave"
    patcher = library.install(*(Patch(x, EVERY, "", (Wrap(x, "late:shout"),)) for x in targets))
    library.load()
    assert states(patcher) == ["applied", "applied"]
