"""Files that released shims wrote, each named for its commit and its torch release."""

from pathlib import Path

import pytest
import torch
from iree.turbine import aot

import shim
from shim._patching.changes import release_of

from ..support import RELEASE, assert_same, reloaded
from .programs import Clipped, Even, Shards

FORMAT_1, FORMAT_2, FORMAT_3 = "8d15156", "128483a", "8c5bbe9"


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
