"""`diff` says what has changed between two programs, and whether a caller could notice."""

import json
import sys

import pytest
import torch
from torch.distributed import _functional_collectives as funcol
from torch.export import Dim, export

import shim
from shim.__main__ import main

from ..files.programs import Even
from ..parallel.ranks import on_each_rank
from ..support import ROOT, module, only_on, t, without_record


def program(forward=lambda self, x: x * self.gain, largest=64, gain=2.0, width=3):
    model = module(forward, gain=torch.full((width,), gain))
    return export(model, (t(4, 3),), dynamic_shapes=({0: Dim("rows", max=largest)},), strict=False)


def test_other_operators_alone_are_not_noticed():
    found = shim.diff(program(), program(lambda self, x: (self.gain * x).clone()))
    assert not found.is_noticeable
    assert "aten.clone.default: 0, now 1" in found.operators


@pytest.mark.parametrize(
    ("changes", "section", "words"),
    [
        ({"largest": 32}, "sizes", "no longer takes rows = 33"),
        ({"gain": 3.0}, "results", "differs"),
        ({"forward": lambda self, x: x * self.gain + x.shape[0] // 5}, "results", "= 5"),
        ({"forward": lambda self, x: [x * self.gain]}, "signature", "output[0]"),
        ({"forward": lambda self, y: y * self.gain}, "signature", "x: float32"),
        ({"forward": lambda self, x: (x * self.gain).double()}, "signature", "now float64"),
        ({"width": 1}, "weights", "gain: float32[3], now float32[1]"),
    ],
)
def test_what_a_caller_could_notice(changes, section, words):
    found = shim.diff(program(), program(**changes))
    assert found.is_noticeable
    assert words in "".join(getattr(found, section))


def test_more_sizes_are_only_noted():
    found = shim.diff(program(largest=32), program())
    assert not found.is_noticeable
    assert "it now also takes rows = 33" in found.notes


def test_programs_without_a_record():
    assert not shim.diff(without_record(program()), without_record(program())).is_noticeable
    assert shim.diff(without_record(program()), without_record(program(largest=32))).sizes


def test_without_weights_no_numbers_are_compared():
    programs = [export(torch.nn.Linear(3, 2, device="meta"), (t(4, 3),)) for _ in range(2)]
    assert "no numbers are compared" in str(shim.diff(*programs))


def test_the_command(tmp_path, capsys):
    old, new = tmp_path / "old.pt2", tmp_path / "new.pt2"
    torch.export.save(program(), old)
    torch.export.save(program(largest=32), new)
    assert main(["diff", str(old), str(old), "--import", "json"]) == 0
    capsys.readouterr()
    assert main(["diff", str(old), str(new), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["is_noticeable"]
    assert main(["diff", str(old), str(ROOT / "README.md")]) == 2


STORED = ROOT / "tests/files/stored"


@only_on("2.9", because="releases that read the later of the files")
def test_files_of_two_releases():
    old, new = (STORED / f"7f4dc71-{each}-Even.pt2" for each in ("2.3.1", "2.9.1"))
    assert Even.__module__ in sys.modules  # the files name its classes
    found = shim.diff(old, new)
    assert not found.is_noticeable
    assert "the numbers agree" in str(found)


@only_on("2.9", because="linking")
def test_ranks_and_linked_programs():
    def ranks(gain):
        def forward(self, x):
            return funcol.all_reduce(x * self.gain, "sum", torch.distributed.group.WORLD)

        return on_each_rank(lambda rank: program(forward, gain=gain + rank))

    old, same, other = ranks(2.0), ranks(2.0), ranks(3.0)
    assert "each rank without its peers" in str(shim.diff(old[1], same[1]))
    assert shim.diff(old[1], other[1]).results
    assert not shim.diff(shim.link(old), shim.link(same)).is_noticeable
    assert shim.diff(shim.link(old), shim.link(other)).results
