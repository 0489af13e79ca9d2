"""A file loads as the program that was saved, or `save` refuses it by name."""

import io
import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import shim

from ..support import (
    BOTH_MODES,
    RELEASE,
    assert_runs,
    assert_same,
    module,
    only_on,
    reloaded,
    saved,
    t,
)


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


@pytest.mark.mends("saved-views", fails="not close")
def test_a_conjugated_and_a_negated_view_keep_their_values():
    turn, other = torch.randn(2, 3, dtype=torch.cfloat).conj().clone().unbind()
    model = module(lambda self, x: (x * self.turn).imag + self.negated, turn=turn.clone().conj())
    model.negated = other.clone().conj().imag
    assert_runs(reloaded(export(model, (t(3),), strict=False)), model, t(3))


@pytest.mark.mends("loaded-weights", fails="two tensors")
def test_weights_stay_tied_and_frozen():
    model = module(lambda self, x: x * self.a * self.b * self.kept * self.passing, kept=t(3))
    model.a = model.b = nn.Parameter(t(3))
    model.register_buffer("passing", model.kept, persistent=False)
    program = reloaded(export(model, (t(3),), strict=False))
    weights = program.state_dict | program.constants
    assert weights["a"] is weights["b"], "two tensors"
    assert weights["kept"] is weights["passing"], "two tensors"
    assert [weights[name].requires_grad for name in ("a", "kept")] == [True, False]


@pytest.mark.mends("frozen-parameters", fails="deserializing")
def test_a_parameter_of_integers():
    model = module(lambda self, x: x * self.codes)
    model.codes = frozen(torch.arange(3).char())
    assert_runs(reloaded(export(model, (t(3),))), model, t(3))


@pytest.mark.mends("saved-names", fails="eserializ|'version'|import_nn_module_stack")
def test_a_comma_in_the_name_of_a_module():
    model = module(lambda self, x: self.heads["3,3;"](x))
    model.heads = nn.ModuleDict({"3,3;": nn.ReLU()})
    for strict in BOTH_MODES:
        program = export(model, (t(3),), strict=strict)
        loaded = reloaded(program)
        assert_runs(loaded, model, t(3))
        assert "3,3;" in str([node.meta.get("nn_module_stack") for node in loaded.graph.nodes])
        file = saved(program)
        with shim.disabled():
            assert_runs(torch.export.load(file), model, t(3))


def unheld():
    """On each release, something that its files cannot hold."""
    if RELEASE >= (2, 9):
        return module(lambda self, x: x @ self.odd, odd=torch.eye(3).to_sparse())
    return module(lambda self, x: x * self.odd.float(), odd=t(3).to(torch.float8_e5m2fnuz))


@pytest.mark.mends("unheld-programs", fails="SerializeError|NotImplementedError")
def test_what_a_file_cannot_hold_is_refused_by_name(tmp_path):
    program, old = export(unheld(), (t(3),), strict=False), tmp_path / "old.pt2"
    old.write_bytes(b"yesterday's program")
    for path in (old, tmp_path / "new.pt2"):
        with pytest.raises(shim.StructureError, match="odd: has the"):
            torch.export.save(program, path)
    assert (list(tmp_path.iterdir()), old.read_bytes()) == ([old], b"yesterday's program")


@only_on("2.8", because="releases that write a string among the results, and cannot read it")
def test_what_would_not_load_is_refused_at_save():
    program = export(module(lambda self, x: (x * 2, "done")), (t(3),), strict=False)
    with pytest.raises(shim.StructureError, match=r"output\[1\]: is the constant 'done'"):
        saved(program)


@only_on("2.3", "2.3", because="files that hold no bool input")
def test_a_bool_input_is_refused_by_name():
    program = export(module(lambda self, x, flip: -x if flip else x * 2), (t(3), True))
    with pytest.raises(shim.StructureError, match="flip: is a bool"):
        saved(program)


def test_a_new_file_is_written_once(tmp_path, monkeypatch):
    for copy in "copyfile", "copyfileobj":
        monkeypatch.setattr(shutil, copy, None)
    model = nn.Linear(3, 3)
    for file in (tmp_path / "new.pt2", io.BytesIO()):
        torch.export.save(export(model, (t(3),)), file)
        assert_runs(torch.export.load(file), model, t(3))


@pytest.mark.mends("damaged-files", fails="DID NOT RAISE")
@pytest.mark.parametrize("width", [4, 1200], ids=["small", "large"])
def test_a_flipped_bit_is_damage(width, tmp_path):
    model, path = nn.Linear(width, width), tmp_path / "model.pt2"
    data = bytearray(saved(export(model, (t(width),))).getvalue())
    data[data.index(model.weight.detach().numpy().tobytes()[:16]) + 3] ^= 0x40
    path.write_bytes(data)
    with pytest.raises(shim.StructureError, match=r"model\.pt2 is damaged"):
        torch.export.load(path)


@only_on("2.8", because="files without checksums")
def test_a_file_without_checksums_loads():
    model = nn.Linear(3, 3)
    torch.serialization.set_crc32_options(False)
    try:
        file = saved(export(model, (t(3),)))
    finally:
        torch.serialization.set_crc32_options(True)
    assert_runs(torch.export.load(file), model, t(3))


@pytest.mark.mends("other-files", fails="KeyError|RuntimeError|version")
def test_another_kind_of_file_is_named(tmp_path):
    torch.save({"weight": t(3)}, tmp_path / "checkpoint.pt2")
    (tmp_path / "cut.pt2").write_bytes(saved(export(nn.ReLU(), (t(3),))).getvalue()[:-99])
    with zipfile.ZipFile(tmp_path / "old.pt2", "w") as archive:
        archive.writestr("version", "2")
        archive.writestr("serialized_exported_program.json", json.dumps({"schema_version": 2}))
    for name, words in {"checkpoint": "torch.save", "old": "before 2.3", "cut": "damaged"}.items():
        with pytest.raises(shim.StructureError, match=f"{name}.pt2 .*{words}"):
            torch.export.load(tmp_path / f"{name}.pt2")


@only_on("2.8", because="packages")
@pytest.mark.mends("packaged-record", fails="DID NOT RAISE|Guard failed|Unexpected|positional")
def test_each_program_of_a_package_keeps_its_record():
    from torch.export.pt2_archive._package import load_pt2, package_pt2

    def multiples_of(step):
        model = module(lambda self, x: x * 2 if x.shape[0] % step == 0 else x)
        return export(model, (t(6),), dynamic_shapes=({0: Dim.AUTO},))

    package_pt2(file := io.BytesIO(), exported_programs={f"by{n}": multiples_of(n) for n in (2, 3)})
    for name, program in load_pt2(file).exported_programs.items():
        with pytest.raises(shim.StructureError, match=f"% {name[2]} == 0"):
            program.module()(t(5))


def test_threads_save_and_load_at_once():
    model = module(lambda self, x, scale: x * scale)  # its constant makes `save` read it back
    program = export(model, (t(3), 2))
    with ThreadPoolExecutor(4) as pool:
        for loaded in list(pool.map(reloaded, [program] * 24)):
            assert_runs(loaded, model, t(3), 2)


@only_on("2.7", because="releases that keep a stride's own symbol")
def test_a_loaded_program_with_a_dynamic_stride_can_be_decomposed():
    model = module(lambda self, x, mask: x + mask.to("cpu", torch.bool))
    args = torch.ones(1, 8), torch.ones(1, 9)[:, 1:].clone()
    program = torch.export.export(model, args, dynamic_shapes={1: "n"})
    assert_same(reloaded(program).run_decompositions({}).module()(*args), model(*args))
