"""The weights of a compiled program come from the whole model's checkpoint."""

import json
import os
import re

import pytest
import torch
import torch.distributed as dist
from iree.turbine import aot
from safetensors.torch import save_file, save_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.export import export

import shim
from shim import _memory
from shim.__main__ import main
from shim._calls.program.rank import Cut, Shard
from shim._iree.checkpoints.matching import Checkpoint

from ..parallel.ranks import on_each_rank
from ..support import IREE, assert_same, module, only_on, slow, t
from .test_shipping import run_bare

IDS = torch.tensor([[1, 2], [3, 4], [8, 0]])
across_devices = pytest.mark.skipif(IREE < (3, 9), reason="IREE before 3.9: several devices")


def language_model():
    torch.manual_seed(0)
    layers = nn.Embedding(9, 8), nn.BatchNorm1d(2), nn.Linear(8, 13), nn.Linear(13, 8, False)
    model = nn.Sequential(*layers, nn.Linear(8, 9, False)).eval().requires_grad_(False)
    model[4].weight = model[0].weight
    model[1].running_mean.normal_()
    return model


def empty():
    """As under accelerate's `init_empty_weights`, inside a module of the user's."""
    model = module(lambda self, ids: self.inner(ids) + self.calls.add_(1), calls=torch.zeros(9))
    model.inner = language_model().to("meta")
    model.inner[4].weight = model.inner[0].weight
    model.inner[1].running_mean = torch.zeros(2)
    return model


def test_a_folder_with_a_prefix_a_tie_and_another_width(tmp_path):
    whole = language_model()
    tensors = {x: y.double() if y.is_floating_point() else y for x, y in whole.state_dict().items()}
    del tensors["0.weight"]
    homes = {name: f"part{name[0]}.safetensors" for name in tensors}
    for home in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == home}, tmp_path / home)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    built = shim.compile_iree(export(empty(), (IDS,)), checkpoint=tmp_path, target="generic")
    assert_same([built.main(IDS), built.main(IDS)], [whole(IDS) + 1, whole(IDS) + 2])
    (result,) = run_bare(built.binary, IDS)
    assert_same(torch.from_numpy(result.data).view(torch.float32), whole(IDS).flatten() + 1)


def test_all_that_does_not_fit_is_refused_at_once(tmp_path):
    tensors = {name: each.clone() for name, each in language_model().state_dict().items()}
    tensors |= {"2.weight": t(8, 13), "2.bias": torch.ones(13).int(), "4.weight": t(9, 8)}
    del tensors["3.weight"], tensors["1.running_mean"]
    save_file(tensors, tmp_path / "m.safetensors")
    program = export(empty(), (IDS,))
    with pytest.raises(shim.StructureError) as refusal:
        shim.compile_iree(program, checkpoint=tmp_path / "m.safetensors")
    for words in (
        "2.weight: the model has [13, 8], the checkpoint [8, 13]",
        "2.bias: the model has torch.float32, the checkpoint torch.int32",
        "3.weight: is missing",
        "1.running_mean: is missing",
        "4.weight: is tied to 0.weight",
    ):
        assert words in str(refusal.value)
    with pytest.raises(shim.StructureError, match=r"inner.0.weight has no values.*--checkpoint"):
        shim.compile_iree(program)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.safetensors", "version https://git-lfs", "a Git LFS pointer"),
        ("m.bin", "", "holds no safetensors file"),
        ("m.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "no index"),
        ("m.safetensors.index.json", '{"weight_map": {"a": "b"}}', "is it missing"),
    ],
)
def test_a_folder_that_is_no_checkpoint(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(shim.StructureError, match=message):
        Checkpoint(tmp_path)


@only_on("2.9", because="`_StridedShard` as it cuts today")
@pytest.mark.parametrize("length", [12, 24])
def test_a_packed_axis_is_cut_as_dtensor_cuts_it(length):
    from torch.distributed.tensor.placement_types import _StridedShard

    whole = t(3, length)
    shards, _ = _StridedShard(1, split_factor=2)._split_tensor(whole, 3, with_padding=False)
    ours = [Shard("weight", None, (Cut(1, 3, at, 2),)).cut_from(whole) for at in range(3)]
    assert_same(ours, list(shards))


@only_on("2.9", because="dynamic dims of DTensors")
@across_devices
def test_ranks_without_weights_become_a_binary_and_an_archive(tmp_path, monkeypatch, capsys):
    from torch.distributed.tensor import parallel

    def one(rank):
        model = empty()
        plan = {"2": parallel.ColwiseParallel(use_local_output=False)}
        plan["3"] = parallel.RowwiseParallel()
        parallel.parallelize_module(model.inner, init_device_mesh("cpu", (2,)), plan)
        torch.export.save(export(model, (IDS,), dynamic_shapes={0: "n"}), f"{rank}.pt2")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_memory, "free_bytes", lambda: 100)
    on_each_rank(one)
    save_model(language_model(), "m.safetensors")
    assert main(["link", "0.pt2", "1.pt2", "-o", "m.pt2"]) == 0
    compile = ["compile", "m.pt2", "--checkpoint", "m.safetensors", "--weights", "m.irpa", "-o"]
    assert main([*compile, "m.safetensors"]) == 1
    assert main([*compile, "m.vmfb"]) == 1
    assert re.search("takes about 1.0 GB.*--check.*--no-check", capsys.readouterr().err)
    assert not os.path.exists("m.irpa")
    assert main([*compile, "m.vmfb", "--target", "hip:gfx942", "--no-check"]) == 0
    printed = capsys.readouterr().out
    assert "--device=hip://0 --device=hip://1" in printed.splitlines()[-1]
    stored = {name: each.as_tensor() for name, each in aot.ParameterArchive("m.irpa").items()}
    assert [name for name in stored if "inner.0" in name] == ["rank0.inner.0.weight"]
    assert_same(stored["rank1.inner.3.weight"], language_model()[3].weight[:, 7:])
    run = shim.compile_iree("m.pt2", checkpoint="m.safetensors").main
    assert_same(run(IDS[:2]), language_model()(IDS[:2]) + 1)


@slow
@only_on("2.5", because="collectives that can be traced")
@across_devices
def test_a_collective_on_weights_alone():
    def forward(self, x):
        dist.all_reduce(total := self.weight * 2)
        return x @ total

    def one(rank):
        return export(module(forward, weight=torch.eye(8) * rank), (t(3, 8),), strict=False)

    x = t(3, 8)
    assert_same(shim.compile_iree(shim.link(on_each_rank(one))).main(x), 2 * x)


def test_weights_stay_out_beside_a_constant_argument(monkeypatch):
    monkeypatch.setattr("shim._iree.sources._MOST_INLINED", 0)
    model, x = module(lambda self, factor, x: self.inner(x) * factor), t(2, 256)
    model.inner = nn.Linear(256, 256).requires_grad_(False)
    built = shim.compile_iree(export(model, (2, x)), target="generic")
    assert_same(built.main(2, x), model(2, x), rtol=1e-4, atol=1e-4)


def test_large_weights_stay_out_of_the_module_and_unmarked(monkeypatch):
    monkeypatch.setattr("shim._iree.sources._MOST_INLINED", 0)
    model, x = nn.Linear(256, 256).requires_grad_(False), t(2, 256)
    built = shim.compile_iree(export(model, (x,)), target="generic")
    assert len(built._shipment.for_calls()[1].binary) < model.weight.nbytes < len(built.binary)
    assert aot.ExternalTensorTrait.get(model.weight) is None
    assert_same(built.main(x), model(x), rtol=1e-4, atol=1e-4)


def stack(layers, bias=False):
    return nn.Sequential(*(nn.Linear(4, 4, bias) for _ in range(layers))).requires_grad_(False)


def filled(model, path, *args):
    program = export(model.to("meta"), args or (t(3, 4),))
    return shim.compile_iree(program, checkpoint=path, target="generic", check=False).main


def test_files_are_chosen_as_transformers_chooses_them(tmp_path):
    old, new, x = stack(2), stack(2), t(3, 4)
    save_file(old.state_dict(), tmp_path / "old.safetensors")
    index = {"weight_map": dict.fromkeys(old.state_dict(), "old.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(old.state_dict(), tmp_path / "model.fp16.safetensors")
    save_file(new.state_dict(), tmp_path / "model.safetensors")
    assert_same(filled(stack(2), tmp_path)(x), new(x), atol=1e-5, rtol=1e-5)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(shim.StructureError, match="has an adapter"):
        filled(stack(2), tmp_path)


@pytest.mark.parametrize(("larger", "key"), [((2, True), "0.bias"), ((3,), "2.weight")])
def test_a_tensor_that_the_model_lacks_is_refused(tmp_path, larger, key):
    save_file(stack(*larger).state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(shim.StructureError, match=f"{key}: is in the checkpoint"):
        filled(stack(2), tmp_path)


def test_a_head_that_the_program_lacks_is_counted(tmp_path, caplog):
    whole, x = nn.ModuleDict({"body": stack(2), "head": nn.Linear(4, 9)}), t(3, 4)
    save_file(whole.state_dict(), tmp_path / "model.safetensors")
    with caplog.at_level("INFO", "shim"):
        assert_same(filled(stack(2), tmp_path)(x), whole.body(x), atol=1e-5, rtol=1e-5)
    assert "left out: 2 tensors" in caplog.text


def test_weights_are_saved_beside_the_binary_with_the_usual_mode(tmp_path):
    binary, weights = tmp_path / "m.vmfb", tmp_path / "m.irpa"
    shim.compile_iree(export(stack(2), (t(3, 4),)), target="generic").save(binary, weights)
    assert weights.stat().st_mode == binary.stat().st_mode
    assert set(dict(aot.ParameterArchive(weights).items())) == {"0.weight", "1.weight"}


def test_a_binary_is_not_saved_over_its_checkpoint(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(stack(2).state_dict(), path)
    program = export(stack(2), (t(3, 4),))
    built = shim.compile_iree(program, checkpoint=path, target="generic", check=False)
    with pytest.raises(shim.StructureError, match="would be lost"):
        built.save(path)
