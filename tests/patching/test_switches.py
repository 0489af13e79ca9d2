"""A user chooses layers and patches, and a torch that lacks a private name loses only a layer."""

import functools
import importlib

import pytest
import torch
from iree.turbine import aot
from torch.export import export

import shim
from shim._files.vetting import probe
from shim._patches import TABLE, patcher
from shim._patching.table import Switches

from ..support import RELEASE, module, only_on, output_of, slow, t

READS = [(x, read) for x in TABLE.layers for read in TABLE.reads_of(x) if read.is_on(RELEASE)]


def chosen(text):
    return {patch.id: layer.name for patch, layer in TABLE.chosen(Switches.parse(text)).items()}


def founding_export():
    model = module(lambda self, x, cache: x + cache[0].sum(0))
    shapes = [None, [{0: torch.export.Dim("past")}]]
    return export(model, (t(3, 8), (t(5, 8),)), dynamic_shapes=shapes, strict=False)


@pytest.mark.parametrize(
    ("setting", "layers"),
    [
        ("", "specs calls files ranks iree"),
        (" On ", "specs calls files ranks iree"),
        ("files", "specs files"),
        ("iree, files", "specs calls files iree"),
        ("-calls", "specs files"),
        ("ranks,-specs", ""),
    ],
)
def test_a_layer_comes_with_what_it_needs_and_goes_with_it(setting, layers):
    assert set(chosen(setting).values()) == set(layers.split())


def test_a_patch_comes_with_what_it_needs_and_goes_with_it():
    assert set(chosen("spec-structure")) == {"spec-structure"}
    assert {"size-contract", "size-answers", "named-axes"} <= set(chosen("small-sizes"))
    assert {"size-contract", "small-sizes"}.isdisjoint(chosen("-size-answers"))
    assert chosen("").keys() - chosen("-small-sizes") == {"small-sizes"}


def test_an_unknown_name_is_refused_and_changes_nothing():
    with pytest.raises(ValueError, match="nearest are 'small-sizes'"), shim.disabled("small-size"):
        pass
    assert all(patch.state != "left out" for patch in shim.status().patches)
    assert founding_export()


def test_install_takes_a_choice():
    try:
        shim.install(only="specs", without=["named-axes"])
        states = {patch.id: patch.state for patch in shim.status().patches}
        assert "shim.record" not in founding_export().graph_module.meta
    finally:
        shim.install(only=[])
    assert states["spec-structure"] == "applied"
    assert states["named-axes"] == states["size-contract"] == "left out"
    assert "shim.record" in founding_export().graph_module.meta


def test_specs_alone_take_devices_by_name():
    model = module(lambda self, left, right: left + right)
    with shim.disabled("calls", "files"):
        exported = aot.export(model, args=(t(2), t(2)), arg_device={"right": 1})
    assert "__device_1" in str(exported.mlir_module)


def test_specs_alone_load_few_lines_and_keep_torchs_checks():
    code = """
        import os, sys
        os.environ["TORCH_EXPORT_SHIM"] = "specs"
        import shim, torch
        shapes = [{0: "rows"}]
        program = torch.export.export(torch.nn.ReLU(), (torch.ones(3, 2),), dynamic_shapes=shapes)
        try:
            program.module()(torch.ones(3, 4))
        except Exception as error:
            print(isinstance(error, shim.StructureError))
        ours = [each for name, each in sys.modules.copy().items() if name.split(".")[0] == "shim"]
        print(sum(len(open(each.__file__).readlines()) for each in ours) <= 5000)
    """
    assert output_of(code).split() == ["False", "True"]


@pytest.mark.parametrize("id", [*TABLE.layers, *TABLE.patches][1:])
@slow
def test_leaving_out_one_breaks_no_other(id, tmp_path):
    with shim.disabled(id):
        shapes = ({0: torch.export.Dim("rows")},)
        program = export(torch.nn.Linear(2, 2), (t(3, 2),), dynamic_shapes=shapes, strict=False)
        torch.export.save(program.run_decompositions(), tmp_path / "saved.pt2")
        assert torch.export.load(tmp_path / "saved.pt2").module()(t(5, 2)).shape == (5, 2)


@only_on("2.5", because="releases whose own check takes a size of 0")
def test_a_refusal_ends_with_its_patch_unless_stock_makes_it_too():
    model = module(lambda self, x: x.sum() + (1 if x.shape[0] > 0 else 2))
    run = export(model, (t(4, 2),), dynamic_shapes={0: "rows"}, strict=False).module()
    with pytest.raises(shim.StructureError, match=r"patch 'size-contract'\.$"):
        run(t(0, 2))
    with pytest.raises(shim.StructureError, match="Torch says") as refusal:
        run(t(4, 3))
    assert "patch" not in str(refusal.value)


def test_a_record_keeps_what_was_left_out(tmp_path):
    with shim.disabled("small-sizes"):
        torch.export.save(founding_export(), tmp_path / "saved.pt2")
    assert "without the patches small-sizes" in str(shim.explain(tmp_path / "saved.pt2"))


@pytest.mark.parametrize(("layer", "read"), READS, ids=[read.target for _, read in READS])
def test_a_private_name_that_has_gone_costs_one_layer(layer, read, monkeypatch, caplog):
    *parents, name = read.target.partition(":")[2].split(".")
    owner = functools.reduce(getattr, parents, importlib.import_module(read.module))
    with monkeypatch.context() as context:
        context.setattr(patcher, "failures", {})
        with shim.disabled():
            context.delattr(owner, name)
        failures = patcher.failures
    with monkeypatch.context() as context:
        context.setattr(patcher, "failures", failures)
        assert failures.keys() & TABLE.layers.keys() == {layer}  # a patch may wrap the name too
        assert layer == "specs" or founding_export()
    shim.install()
    assert [each.name for each in caplog.records].count("shim") == len(failures)


def test_a_private_name_that_one_patch_reads_costs_only_that_patch(monkeypatch):
    with monkeypatch.context() as context:
        context.setattr(patcher, "failures", {})
        with shim.disabled():
            context.delattr("torch._dynamo.variables.BaseListVariable")
        assert patcher.failures.keys() == {"unknown-results"}
        assert founding_export()
    shim.install()


@only_on("2.9", because="the newest format of files, which a later torch is likeliest to have")
def test_the_probes_pass_and_notice_a_hook_that_is_not_called(monkeypatch):
    for patch in TABLE.patches.values():
        assert not patch.probe or patcher.resolve(patch.probe)() is None
    monkeypatch.setattr("shim._files.vetting.program._check", lambda *_: None)
    with pytest.raises(Exception):  # noqa: B017, PT011
        probe.probe()
    with shim.disabled("empty-sizes"), pytest.raises(AssertionError, match="gets wrong"):
        patcher.resolve(TABLE.patches["empty-sizes"].probe)()
