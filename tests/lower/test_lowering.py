"""What IREE compiles on one release it compiles on all. Each result is compared with eager."""

import operator
import re

import pytest
import torch
from iree.turbine import aot
from torch.export import export
from torch.nn import functional

import shim

from ..support import IREE, assert_same, dim, module, only_on, reloaded, t

pytestmark = pytest.mark.filterwarnings("ignore:When strict_export")


def assert_compiles(output, model, *args):
    assert_same(shim.compile_iree(output).main(*args), model(*args), rtol=1e-4, atol=1e-4)


def outer():
    return module(lambda self, x: torch.outer(x, x))


def composites(self, x, image):
    return [
        torch.outer(x, x),
        torch.vstack([x, x * 2]),
        torch.meshgrid(x, x, indexing="ij")[1] * 2,
        torch.einsum("i,j->ij", x, x),
        torch.diff(x),
        torch.where(x.isfinite(), x, 0.0),
        torch.kron(image[0], image[1]),
        functional.pad(image, (1, 1), mode="circular"),
        functional.interpolate(image, scale_factor=2, mode="linear"),
    ]


@pytest.mark.mends("iree-operators", fails="failed to legalize|IREE cannot compile")
def test_iree_runs_composite_operators():
    model = module(composites)
    options = {"args": (t(4), t(2, 2, 4)), "dynamic_shapes": ({0: "n"}, None)}
    for output in (aot.export(export(model, **options)), aot.export(model, **options)):
        assert_compiles(output, model, t(7), t(2, 2, 4))


def in_place(self, x, index):
    y = x * 2
    y += x
    return y.relu_().masked_fill_(x > 1, -1.0)


def assigns_a_number(self, x, index):
    y = x.clone()
    y[:, index] = 5.0
    return y.index_fill(-1, -index - 1, 7.0)


def has_blocks(self, x, index):
    with torch.no_grad():
        y = x * 2
    with torch.autocast("cpu", enabled=False):
        return y + x


@pytest.mark.parametrize(
    "forward",
    [
        in_place,
        assigns_a_number,
        pytest.param(has_blocks, marks=only_on("2.6", because="earlier ones export these wrongly")),
    ],
)
def test_a_loaded_program_compiles_as_its_module_does(forward):
    model, args = module(forward), (t(3, 4), torch.tensor([0, 2]))
    assert_compiles(aot.export(reloaded(export(model, args))), model, *args)


@pytest.mark.mends("split-tensors", fails="IREE cannot compile")
def test_split_and_its_kin():
    def forward(self, x):
        query, key = x.chunk(2, 1)
        return query * key + x.split([1, 3], 1)[0] + x.split(2, 1)[1] + x.unbind(1)[2][:, None]

    model = module(forward)
    options = {"args": (t(3, 4),), "dynamic_shapes": {0: "rows"}}
    for output in (aot.export(reloaded(export(model, **options))), aot.export(model, **options)):
        assert_compiles(output, model, t(5, 4))


@pytest.mark.mends("iree-spellings", fails="must be Any Torch tensor|failed to legalize|sym_float")
def test_iree_runs_arithmetic_with_a_size_and_masks():
    def forward(self, x, cache):
        past, places = cache.shape[0], torch.arange(x.shape[0])
        mask = ((x > 0) & (x < 1)) | ((x < -1) ^ (places > 2))
        return torch.where(mask, x, 0.0) * (places + past), x * (past * 0.5) - past, places < past

    model, shapes = module(forward), ({0: dim("seq")}, {0: dim("past")})
    assert_compiles(aot.export(model, args=(t(3), t(5)), dynamic_shapes=shapes), model, t(6), t(4))


@only_on("2.4", because="releases on which a power of a size is an int")
def test_a_power_of_a_size():
    model = module(lambda self, x: x + x.shape[0] ** 2)
    assert_compiles(aot.export(model, args=(t(3),), dynamic_shapes=({0: dim()},)), model, t(6))


@pytest.mark.mends("compiled-checks", fails="sym_not|sym_max|Unsupported")
def test_iree_runs_a_model_with_assertions_on_sizes():
    model = module(lambda self, x: x * 2)
    program = export(model, (t(4),), dynamic_shapes=({0: dim()},))
    graph, x = program.graph, next(iter(program.graph.nodes))
    with graph.inserting_before(x.next):  # as 2.5 writes them, and format version 1
        size = graph.call_function(torch.ops.aten.sym_size.int, (x, 0))
        is_large = graph.call_function(operator.gt, (size, 99))
        is_small = graph.call_function(torch.sym_not, (is_large,))
        graph.call_function(torch.ops.aten._assert_scalar.default, (is_small, "too large"))
    traced = size.meta["val"] = x.meta["val"].shape[0]
    is_large.meta["val"], is_small.meta["val"] = traced > 99, torch.sym_not(traced > 99)
    assert_compiles(aot.export(program), model, t(6))


def test_a_table_up_to_its_end_and_a_bool_keyword(strict):
    def forward(self, x, *, flip):
        return x * self.table[:, : x.shape[1]].contiguous() * (-1 if flip else 1)

    model, x = module(forward, table=t(2, 32, 4)), t(2, 32, 4)
    options = {"dynamic_shapes": {"x": {1: "seq"}}, "strict_export": strict}
    output = aot.export(model, args=(t(2, 8, 4),), kwargs={"flip": True}, **options)
    assert_same(shim.compile_iree(output).main(x, flip=True), model(x, flip=True))


def by_builder(program):
    builder = aot.FxProgramsBuilder(outer())
    builder.export_program(lambda model, x: model(x), name="main", args=(t(4),))
    return aot.export(builder)


def by_class(program):
    class Compiled(aot.CompiledModule):
        main = program

    return aot.export(Compiled)


@pytest.mark.parametrize(
    "route",
    [aot.export, lambda program: aot.export(reloaded(program)), by_builder, by_class],
    ids=["program", "loaded", "builder", "class"],
)
def test_every_route_and_the_users_program_is_unchanged(route):
    program = export(outer(), (t(4),))
    before = str(program)
    assert_compiles(route(program), outer(), t(4))
    assert str(program) == before


def test_a_loaded_derived_dim():
    half, model = dim("half", max=8), module(lambda self, x, y: torch.cat([x, x]) + y)
    program = reloaded(export(model, (t(3), t(6)), dynamic_shapes=({0: half}, {0: 2 * half})))
    assert_compiles(aot.export(program), model, t(5), t(10))


def test_bitwise_operators_with_tensors_numbers_and_sizes():
    def forward(self, x):
        combine = operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift
        return [each(x, other) for each in combine for other in (x % 3, 2, x.shape[0])]

    model, shapes = module(forward), ({0: "n"},)
    output = aot.export(model, args=(torch.arange(4),), dynamic_shapes=shapes, strict_export=False)
    assert_compiles(output, model, torch.arange(6) * 50)


@pytest.mark.skipif(IREE in ((3, 6), (3, 7)), reason="IREE 3.6 and 3.7 get barriers at products")
def test_a_model_that_compiles_on_stock_keeps_its_mlir():
    nn = torch.nn
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(16, 4), nn.LayerNorm(4), nn.GELU(), nn.Softmax(-1))

    def mlir(shapes):
        output = aot.export(model.eval(), args=(t(3, 2, 6, 6),), dynamic_shapes=shapes)
        return str(output.mlir_module)

    def tensor_operators(text):
        return re.findall(r"= (torch\.\S+) .* -> !torch.vtensor", text)

    with shim.disabled():
        static, dynamic = mlir(None), mlir(({0: dim()},))
    assert mlir(None) == static
    assert tensor_operators(mlir(({0: dim()},))) == tensor_operators(dynamic) != []


@only_on("2.6", because="torch itself decomposes `outer` before")
def test_the_users_decomposition_wins():
    table = {torch.ops.aten.outer.default: lambda x, y: x[:, None] + y}
    with aot.extend_aot_decompositions() as current:
        current.update(table)
        output = aot.export(export(outer(), (t(4),)))
    x = t(4)
    assert_same(shim.compile_iree(output, check=False).main(x), x[:, None] + x)
