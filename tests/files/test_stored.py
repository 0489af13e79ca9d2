"""Files that released shims wrote, each named for its commit and its torch release."""

from pathlib import Path

import pytest
import torch
from iree.turbine import aot

import shim
from shim._patching.changes import release_of

from ..support import RELEASE, assert_same, only_on, reloaded, saved
from .programs import Clipped, Even, Rank, Shards, Shortcut

pytestmark = pytest.mark.each_release

FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4 = "8d15156", "128483a", "8c5bbe9", "848b2b3"
FORMAT_5 = "7f4dc71"
NAMES = "Rank0", "Rank1", "Linked"


def stored(commit, model):
    paths = sorted(Path(__file__).with_name("stored").glob(f"{commit}-*-{model.__name__}.pt2"))
    readable = [path for path in paths if release_of(path.name.split("-")[1]) <= RELEASE]
    assert readable
    return pytest.mark.parametrize("path", readable, ids=lambda path: path.stem)


def assert_checks_and_compiles(program, refusal):
    with pytest.raises((RuntimeError, AssertionError), match=refusal):
        program.module()(Shards([torch.ones(5, 3), torch.ones(5, 3)]))
    args = Even.args(5)
    assert_same(program.module()(*args), Even()(*args))
    assert_same(shim.compile_iree(aot.export(program)).main(*args), Even()(*args))


@stored(FORMAT_1, Even)
def test_format_1_still_checks_and_compiles(path):
    assert_checks_and_compiles(torch.export.load(path), "Guard failed")


@stored(FORMAT_2, Even)
def test_format_2_still_checks_and_compiles(path):
    assert_checks_and_compiles(torch.export.load(path), "n % 2 == 0")


@stored(FORMAT_2, Clipped)
def test_format_2_refuses_outside_its_assumptions_also_when_decomposed_and_saved(path):
    program = torch.export.load(path)
    for each in (program, reloaded(program), reloaded(program.run_decompositions())):
        assert_same(each.module()(*Clipped.args(6)), Clipped()(*Clipped.args(6)))
        with pytest.raises(shim.StructureError, match=r"Export it again.*shim.vouch"):
            each.module()(*Clipped.args(3))


@stored(FORMAT_3, Even)
def test_format_3_still_checks_and_compiles(path):
    assert_checks_and_compiles(torch.export.load(path), "n % 2 == 0")


@stored(FORMAT_4, Even)
def test_format_4_still_checks_and_compiles(path):
    assert_checks_and_compiles(torch.export.load(path), "n % 2 == 0")


@stored(FORMAT_4, Shortcut)
def test_a_size_that_only_warned_is_refused_until_it_is_vouched_for(path):
    program, (x,) = torch.export.load(path), Shortcut.args(1)
    with pytest.raises(shim.StructureError, match=r"shim.vouch\(program, {'n': 1}\)"):
        program.module()(x)
    vouched = reloaded(shim.vouch(program, {"n": 1}))
    assert_same(vouched.module()(x), x)


@stored(FORMAT_5, Even)
def test_format_5_still_checks_and_compiles(path):
    assert_checks_and_compiles(torch.export.load(path), "n % 2 == 0")


@stored(FORMAT_5, Shortcut)
def test_format_5_takes_the_size_that_it_has_tried(path):
    (x,) = Shortcut.args(1)
    assert_same(reloaded(torch.export.load(path)).module()(x), x)


@only_on("2.9", because="linking")
@pytest.mark.parametrize("commit", [FORMAT_4, FORMAT_5])
def test_ranks_and_a_linked_program(commit, caplog):
    files = [Path(__file__).with_name("stored") / f"{commit}-2.9.1-{x}.pt2" for x in NAMES]
    stored_whole, (x,) = torch.export.load(files[2]), Rank.args(5)
    assert not [each for each in caplog.records if each.exc_info]
    for linked in stored_whole, reloaded(stored_whole), shim.link(files[:2]):
        assert aot.DeviceTensorTrait.get(linked.state_dict["rank1.weight"]).ordinal == 1
        assert_same(shim.compile_iree(linked).main(x), Rank.whole(x))
        assert b"DeviceTensorTrait" not in saved(linked).getvalue()
