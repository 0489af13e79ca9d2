"""A file is data: loading it, and calling its program, runs none of its text."""

import collections
import contextlib
import io
import json
import os
import random
import re
import resource
import sys
import time
import zipfile

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.export import export, unflatten

import shim
from shim._files.vetting.operators import _HIGHER_ORDER

from ..support import (
    RELEASE,
    Batch,
    Pair,
    Sharded,
    Split,
    assert_same,
    dim,
    module,
    only_on,
    register,
    reloaded,
    saved,
    t,
)

HAS_EXAMPLE = only_on("2.4", because="files that hold their example")


def small_program():
    def forward(self, x, feed, *, name):
        y = torch.cond(x.sum() > 0, lambda z: z.sin(), lambda z: z.cos(), (self.inner(x),))
        return {"y": y[: x.shape[0] // 2] * feed["scale"]}

    model = module(forward)
    model.inner = torch.nn.Linear(3, 3)
    shapes = {"x": {0: torch.export.Dim.AUTO}}
    return export(model, *call(), dynamic_shapes=shapes, strict=RELEASE < (2, 6))


def call():
    return (t(6, 3), {"scale": t(3)}), {"name": "text"}


def entries_of(program, with_record=False):
    with zipfile.ZipFile(saved(program)) as archive:
        names = [name for name in archive.namelist() if with_record or "shim/" not in name]
        return {name: archive.read(name) for name in names}


def archive_of(entries):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    file.seek(0)
    return file


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def with_pickled_weights(value):
    entries = entries_of(export(module(lambda self, x: x * self.w, w=t(3)), (t(3),)))
    for name, data in entries.items():
        if name.endswith("weights_config.json"):
            entries[name] = data.replace(b'"use_pickle": false', b'"use_pickle": true')
        elif "state_dict" in name or "data/weights/" in name:
            entries[name] = pickled(value if RELEASE >= (2, 9) else {"w": value})
    return archive_of(entries)


@pytest.mark.mends("inert-files", fails="DID NOT RAISE|mkdir|Regex pattern|NoneType|Error")
def test_a_pickle_calls_nothing(tmp_path):
    with pytest.raises(shim.StructureError, match=r"mkdir|posix") as refusal:
        torch.export.load(with_pickled_weights(MakesAFolder(tmp_path / "ran")))
    assert "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1" in str(refusal.value)
    assert not list(tmp_path.iterdir())


class Note:
    pass


def with_a_note():
    x = t(3)
    x.note = Note()
    return with_pickled_weights(x)


@only_on("2.4", because="`add_safe_globals`")
def test_a_class_is_refused_until_it_is_allowed():
    with pytest.raises(shim.StructureError, match=r"add_safe_globals\(\[.*test_inert.Note\]\)"):
        torch.export.load(with_a_note())
    before = torch.serialization.get_safe_globals().copy()
    torch.serialization.add_safe_globals([Note])
    try:
        assert isinstance(torch.export.load(with_a_note()).state_dict["w"].note, Note)
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


def test_a_trusted_file_is_not_checked(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert isinstance(torch.export.load(with_a_note()).state_dict["w"].note, Note)


class Layer:
    def __init__(self, keys):
        self.keys = keys


@register
class Layered(Sharded):
    """Keeps its tensors in objects of a class that is not registered, as caches do."""

    def __init__(self, shards, layout=None):
        self.layers, self.layout = list(map(Layer, shards)), layout

    shards = property(lambda self: tuple(each.keys for each in self.layers))


@HAS_EXAMPLE
@pytest.mark.parametrize(
    "make",
    [
        lambda x: Pair(x, x + 1),
        lambda x: Batch(x, x + 1),
        lambda x: Split([x], (torch.float16, 2)),
        lambda x: Layered([x]),
        lambda x: collections.defaultdict(list, a=x),
        lambda x: collections.OrderedDict(a=x),
        lambda x: collections.deque([x]),
    ],
    ids="namedtuple dataclass node layers defaultdict OrderedDict deque".split(),  # noqa: SIM905
)
def test_an_ordinary_example_loads_with_no_step(make, caplog):
    model, example = module(lambda self, feed, x: x * 2), (make(t(3)), t(3))
    loaded = reloaded(export(model, example, strict=False))
    assert_same(loaded.example_inputs[0], example)
    assert not [each for each in caplog.records if each.exc_info]


def test_a_program_of_fake_tensors_loads():
    with FakeTensorMode():
        program = export(torch.nn.Linear(3, 2), (t(4, 3),), dynamic_shapes=({0: dim()},))
    assert reloaded(program).state_dict["weight"].shape == (2, 3)


@pytest.mark.mends("quoted-guards", fails="ran")
def test_a_string_or_a_key_of_the_call_stays_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "' or __import__('os').mkdir('ran') or '"
    entries = entries_of(export(module(lambda self, x, name: x * 2), (t(3), "NAME")))
    entries = {name: x.replace(b'"NAME"', json.dumps(text).encode()) for name, x in entries.items()}
    run = torch.export.load(archive_of(entries)).module()
    with contextlib.suppress(Exception):
        run(t(3), "other")
    assert os.listdir() == []
    assert_same(run(x := t(3), text), x * 2)


def with_output_structure(change):
    entries = entries_of(export(module(lambda self, x: ((x * 2, 1),)), (t(3),), strict=False))
    name, graph = parsed_graph(entries)
    signature = graph["graph_module"]["module_call_graph"][0]["signature"]
    spec = json.loads(signature["out_spec"])
    spec[1]["children_spec"][0] |= change
    signature["out_spec"] = json.dumps(spec)
    return archive_of(entries | {name: json.dumps(graph)})


def default_dict(module, name):
    factory = {"default_factory_module": module, "default_factory_name": name}
    return {"type": "collections.defaultdict", "context": factory | {"dict_context": ["a", "b"]}}


@pytest.mark.parametrize(
    "change",
    [
        default_dict("this", "s"),
        default_dict("os", "abort"),
        default_dict("builtins", "list") | {"shim.v2:context": [{"class": "io:FileIO"}, [0, 1]]},
        {"context": json.dumps({"__enum__": True, "fqn": "this:s", "name": "a"})},
        {"type": "shim.v1:this:s"},
    ],
)
def test_a_structure_imports_nothing_and_holds_no_function(change):
    with pytest.raises(shim.StructureError, match=r"this|abort|FileIO"):
        torch.export.load(with_output_structure(change))
    assert "this" not in sys.modules


@only_on("2.8", because="packages")
def test_a_library_in_a_package_is_not_loaded(monkeypatch):
    from torch.export.pt2_archive._package import load_pt2

    entries, opened = entries_of(export(torch.nn.ReLU(), (t(3),))), []
    entries[f"{next(iter(entries)).partition('/')[0]}/data/aotinductor/model/a.so"] = b"\x7fELF"
    monkeypatch.setattr(torch._C._aoti, "AOTIModelPackageLoader", lambda *x: opened.append(x))
    assert_same(torch.export.load(archive_of(entries)).module()(x := t(3)), x.relu())
    assert list(load_pt2(archive_of(entries)).aoti_runners) == ["model"]
    assert opened == []


def parsed_graph(entries):
    name = next(x for x in entries if x.endswith(("models/model.json", "exported_program.json")))
    return name, json.loads(entries[name])


def test_no_name_is_taken_that_python_would_read_as_another():
    entries = entries_of(small_program())
    entry, graph = parsed_graph(entries)
    nodes = graph["graph_module"]["graph"]["nodes"]
    subgraphs = [x["arg"]["as_graph"] for n in nodes for x in n["inputs"] if "as_graph" in x["arg"]]
    first_value = next(iter(graph["graph_module"]["graph"]["tensor_values"]))
    keywords = [each["name"] for node in nodes for each in node["inputs"] if each["name"]]
    for old in "inner.weight", keywords[0], subgraphs[0]["name"], first_value:
        wide = chr(ord(old[0]) + 0xFEE0) + old[1:]
        with pytest.raises(shim.StructureError, match=f"{wide}.* name"):
            torch.export.load(archive_of(entries | {entry: json.dumps(replaced(graph, old, wide))}))


def test_a_name_in_another_script_loads():
    model = module(lambda self, x: x * self.重み, 重み=t(3))
    loaded = reloaded(export(model, (x := t(3),), strict=False))
    assert_same(loaded.module()(x), model(x))


VALUE = {"as_tensor": {"name": "x"}}


def calling(operator, *arguments, **keywords):
    """A file whose `cond` has given way to another operator. None stands for a subgraph."""
    entries = entries_of(small_program())
    entry, graph = parsed_graph(entries)
    node = next(x for x in graph["graph_module"]["graph"]["nodes"] if x["target"].endswith("cond"))
    named = [*(("", each) for each in arguments), *keywords.items()]
    node["inputs"] = [{"name": x, "arg": each or node["inputs"][1]["arg"]} for x, each in named]
    node["target"] = f"torch.ops.higher_order.{operator}"
    return archive_of(entries | {entry: json.dumps(graph)})


@pytest.mark.parametrize("operator", sorted(_HIGHER_ORDER))
def test_an_operator_calls_no_value(operator):
    with pytest.raises(shim.StructureError, match=f"{operator}' call what is no subgraph"):
        torch.export.load(calling(operator, *[VALUE] * 6))


def test_an_operator_calls_no_value_by_a_detour():
    wrap = {"as_operator": "torch.ops.higher_order.wrap"}
    for file in (
        calling("wrap", func=VALUE),
        calling("wrap", wrap, VALUE),
        calling("with_effects", VALUE, wrap, VALUE),
        calling("cond", VALUE, None, wrap, VALUE),
        calling("wrap_activation_checkpoint", None, context_fn=VALUE),
    ):
        with pytest.raises(shim.StructureError, match="call what is no subgraph"):
            torch.export.load(file)


def texts_in(data):
    """The strings of a JSON text, and of the JSON texts among them."""
    found = {json.loads(each) for each in re.findall(r'"(?:[^"\\]|\\.)*"', data)}
    inner = [texts_in(each) for each in found if each[:1] in ("[", "{")]
    return found.union(*inner)


def replaced(data, old, new):
    """Replace a whole string throughout, so that all the uses of a name still agree."""
    if isinstance(data, dict):
        return {replaced(k, old, new): replaced(v, old, new) for k, v in data.items()}
    if isinstance(data, list):
        return [replaced(each, old, new) for each in data]
    if isinstance(data, str) and data != old and data[:1] in ("[", "{"):
        with contextlib.suppress(ValueError):
            return json.dumps(replaced(json.loads(data), old, new))
    return new if data == old else data


RUN = "__import__('os').mkdir('ran')"
ALTERATIONS = [
    RUN,
    f"{{}}={RUN}",
    f"({RUN} or {{}})",
    f'{{}}" + str({RUN}) + "',
    f"{{}}' + str({RUN}) + '",
    f'{{}}", {RUN}, "',
    f"{{}}\n{RUN}\n",
    f"Max({RUN!r}, 1)",
    "9**9**9",
    "Pow(Integer(9), Pow(Integer(9), Integer(9)))",
    "u99999999999",
    "torch.os.mkdir",
    "torch.ops.load_library",
    "torch.ops.aten.from_file.default",
    "_operator.methodcaller",
    "torch.utils.tensorboard",
    "this",
    "{}.__class__",
    "\uff46orward._\uff3fbuiltins_\uff3f.get",
    "_\uff3fimport_\uff3f",
    "to_folder",
    "torch.ops.higher_order.wrap",
    "",
]


@pytest.mark.parametrize("with_record", [False, True])
def test_altered_text_loads_or_is_refused_and_runs_nothing(with_record, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entries = entries_of(small_program(), with_record)
    parsed = {name: json.loads(data) for name, data in entries.items() if name.endswith(".json")}
    texts = sorted(texts_in(json.dumps(list(parsed.values()))))
    trials = [(old, new) for old in texts for new in ALTERATIONS]
    random.Random(0).shuffle(trials)
    count, loaded = 25 * int(os.environ.get("SHIM_TEST_SEEDS", "12")), 0
    torch.export.load(archive_of(entries)).module()(*call()[0], **call()[1])
    imported = {name.partition(".")[0] for name in sys.modules}
    for old, new in trials[:count]:
        altered = {x: json.dumps(replaced(parsed[x], old, new.replace("{}", old))) for x in parsed}
        start, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with contextlib.suppress(Exception):
            program = torch.export.load(archive_of(entries | altered))
            loaded += 1
            for make in torch.export.ExportedProgram.module, unflatten:
                with contextlib.suppress(Exception):
                    make(program)(*call()[0], **call()[1])
        assert os.listdir() == [], (old, new)
        assert time.process_time() - start < 10, (old, new)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 200_000, (old, new)
    assert {name.partition(".")[0] for name in sys.modules} == imported
    assert 0 < loaded < count
