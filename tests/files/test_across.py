"""Files that real releases wrote. The matrix gathers them in the folder `SHIM_TEST_FILES`."""

import os
from pathlib import Path

import pytest
import torch

import shim
from shim._patches.shared import SUPPORTED
from shim._patching.changes import release_of

from ..support import RELEASE, assert_same, only_on
from . import programs

pytestmark = pytest.mark.each_release

GATHERED = os.environ.get("SHIM_TEST_FILES")
FOLDERS = (
    sorted(Path(GATHERED).iterdir(), key=lambda each: release_of(each.name)) if GATHERED else []
)
EARLIER = [folder for folder in FOLDERS if release_of(folder.name) < RELEASE]
LATER = [folder for folder in FOLDERS if release_of(folder.name) > RELEASE]


def needs(folders):
    reason = "no such release in this run of the matrix"
    return pytest.mark.skipif(not folders, reason=reason, releases=SUPPORTED)


def model_in(path):
    return programs.MODELS[path.stem.partition("-")[2]]


def assert_opens(path):
    model, before = model_in(path), path.read_bytes()
    run = torch.export.load(path).module()
    for size in (5, 6):
        ours, theirs = model.args(size), model.args(size)
        assert_same(run(*ours), model()(*theirs))
        assert_same(ours, theirs)
    if model is not programs.Even:
        with pytest.raises((RuntimeError, AssertionError), match="16"):
            run(*model.args(17))
    assert path.read_bytes() == before


def assert_all_open(folder):
    paths = list(folder.glob("*.pt2" if shim.status().active else "stock-*.pt2"))
    assert paths
    if RELEASE == (2, 3):  # it cannot read this file of its own, which later releases do
        paths.remove(folder / "stock-Masked.pt2")
    for path in paths:
        assert_opens(path)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = Path(GATHERED or tmp_path_factory.mktemp("files"))
    if not GATHERED:
        programs.save_all(folder)
    return folder / torch.__version__.partition("+")[0]


def test_opens_its_own_files(own):
    assert_all_open(own)


@pytest.mark.behaviour
@pytest.mark.parametrize("folder", EARLIER, ids=[f"from {folder.name}" for folder in EARLIER])
def test_opens_files(folder):
    assert_all_open(folder)


OLDEST = [folder for folder in EARLIER if release_of(folder.name) <= (2, 5)][:1]


@needs(OLDEST)
@pytest.mark.mends(
    "older-files", fails="does not match our current|KeyError|deserializing|^AssertionError: $"
)
def test_a_file_of_an_earlier_schema_is_migrated():
    assert_opens(OLDEST[0] / "stock-Net.pt2")


def assert_later_files_open_or_name_both_releases():
    for path in LATER[-1].glob("stock-*.pt2"):
        try:
            torch.export.load(path)
        except Exception as error:
            if LATER[-1].name not in str(error) or torch.__version__ not in str(error):
                pytest.fail(f"it does not name both releases: {error}")
        else:
            assert_opens(path)


@needs(LATER)
@only_on("2.3", "2.8", because="releases that are known to lack a later one's archive")
@pytest.mark.mends("newer-files", fails="both releases")
def test_a_later_file_opens_or_names_both_releases():
    assert_later_files_open_or_name_both_releases()


@needs(LATER)
@only_on("2.9", because="releases that need no patch for a later one's files yet")
def test_a_later_file_of_the_same_archive():
    assert_later_files_open_or_name_both_releases()
