"""Calls of single operators, and whole layers, from torch's own `op_db` and `module_db`."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from shim._compat import Operator
from shim._iree.lower import internals

_MOST_SAMPLES = 60  # that are looked at, for each entry and dtype
_MOST_CALLS = 5  # that are kept, for each operator
_MOST_ELEMENTS = 20_000
_STATIC = (
    *("weight", "bias", "running_mean", "running_var", "params"),  # as in a real model
    *("boundaries", "sorted_sequence", "offsets"),  # which would not stay sorted at another size
)
_SIZES = ("size", "shape", "output_size", "end", "n")  # which a real model takes from a tensor


class Case(NamedTuple):
    model: torch.nn.Module
    args: tuple[torch.Tensor, ...]
    dynamic_shapes: object = None


class Call(NamedTuple):
    operator: str
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def function(self) -> Operator:
        namespace, name, overload = self.operator.split(".")
        found: Operator = getattr(getattr(getattr(torch.ops, namespace), name), overload)
        return found

    def named(self) -> dict[str, object]:
        names = [each.name for each in self.function()._schema.arguments]
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def traits(self) -> set[object]:
        """Return what may lead IREE down another path than it takes for other calls."""
        tensors = [x for x in pytree.tree_leaves((self.args, self.kwargs)) if torch.is_tensor(x)]
        arguments = {(name, _kind(value)) for name, value in self.named().items()}
        ranks = tuple(min(each.dim(), 4) for each in tensors[:3])
        return {ranks, *((each.dtype,) for each in tensors[:1]), *arguments}

    def cases(self, dynamic_axes: int) -> Iterator[Case]:
        """Yield cases with some leading axes dynamic, and also with only the first result."""
        model = _OneCall(self, dynamic_axes)
        yield Case(model, model.example, model.dynamic_shapes)
        if len(self.function()._schema.returns) > 1:
            first = _OneCall(self, dynamic_axes, only_first=True)
            yield Case(first, first.example, first.dynamic_shapes)


class _OneCall(torch.nn.Module):
    """Takes the tensors of a call, and one more for each list of sizes that is to be dynamic."""

    def __init__(self, call: Call, dynamic_axes: int, only_first: bool = False) -> None:
        super().__init__()
        self.call = call
        self.only_first = only_first
        self.carried = [x for x, each in call.named().items() if dynamic_axes and _is_size(x, each)]
        tensors = []
        axes = []
        for name, value in call.named().items():
            if name in self.carried:
                value = torch.zeros([max(size, 1) for size in pytree.tree_leaves(value)])
            for tensor in filter(torch.is_tensor, pytree.tree_leaves(value)):
                tensors.append(tensor)
                axes.append(_leading_axes(tensor, 0 if name in _STATIC else dynamic_axes))
        self.example = tuple(tensors)
        self.dynamic_shapes = (tuple(axes),) if any(axes) else None

    def forward(self, *tensors: torch.Tensor) -> object:
        if "attention" in self.call.operator:
            self._tie_equal_axes(tensors)
        given = iter(tensors)
        named = {}
        for name, value in self.call.named().items():
            if name in self.carried:
                sizes, spec = pytree.tree_flatten(value)
                pairs = zip(sizes, next(given).shape, strict=True)
                named[name] = spec.unflatten([old if old < 2 else new for old, new in pairs])
            else:
                named[name] = pytree.tree_map_only(torch.Tensor, lambda _: next(given), value)
        args = [named.pop(name) for name in list(named)[: len(self.call.args)]]
        results = self.call.function()(*args, **named)
        return results[0] if self.only_first else results

    def _tie_equal_axes(self, tensors: Sequence[torch.Tensor]) -> None:
        """Tie axes of equal size, since some kernels read past arguments that do not fit."""
        first: dict[tuple[int, int], int] = {}
        for tensor, example in zip(tensors, self.example, strict=True):
            for axis in range(-example.dim(), 0):
                size = tensor.shape[axis]
                torch._check(size == first.setdefault((axis, example.shape[axis]), size))


def calls() -> dict[str, list[Call]]:
    """Collect a few different calls of each operator that the samples reach or decompose to."""
    from torch.testing._internal.common_methods_invocations import op_db

    torch.manual_seed(0)
    recorder = _Recorder()
    for dtype, info in itertools.product((torch.float32, torch.int64, torch.bool), op_db):
        if info.supports_dtype(dtype, "cpu"):
            with contextlib.suppress(Exception):
                most = _MOST_SAMPLES if dtype.is_floating_point else 4
                for each in list(itertools.islice(info.sample_inputs("cpu", dtype), most)):
                    recorder.run(info.op, (each.input, *each.args), each.kwargs)
    for _, case in layers(_MOST_CALLS):
        recorder.run(case.model, case.args, {})
    for name, *args in _lacking_calls():
        recorder.run(Call(f"aten.{name}", (), {}).function(), args, {})
    recorder.decompose_all()
    return {name: _most_varied(each) for name, each in sorted(recorder.calls.items())}


def _lacking_calls() -> Iterator[tuple[Any, ...]]:
    """Calls that real programs have and no sample reaches, many from making a write functional."""
    image = torch.randn(2, 3, 4, 6)
    ints = torch.randint(-99, 99, (4, 8))
    yield (
        "_convolution.default",
        image,
        torch.randn(4, 3, 3, 3),
        None,
        *[[1, 1]] * 3,
        False,
        [0, 0],
        1,
        *[False] * 4,
    )
    yield "bitwise_and.Scalar", ints, 0xFF
    yield "col2im.default", torch.randn(2, 8, 12), [4, 5], [2, 2], [1, 1], [0, 0], [1, 1]
    yield "copy.default", image, image[0] * 2
    yield "copy.default", ints, ints * 0.3
    yield "fill.Tensor", image, torch.tensor(2.0)
    yield "im2col.default", image, [2, 2], [1, 1], [0, 0], [1, 1]
    yield "meshgrid.default", [torch.randn(3), torch.randn(4)]
    yield "pow.Scalar", 100.0, image
    yield "select_copy.int", image, 1, -1
    yield "slice_copy.Tensor", image, 2, 1, 3
    yield "split_copy.Tensor", image, 2, 3
    yield "to.other", ints, image
    yield "view.dtype", image, torch.int32
    yield "upsample_bilinear2d.default", image, [7, 9], False
    yield "upsample_nearest1d.default", image[0], [9]
    yield "upsample_nearest2d.default", image, [7, 9]
    yield "_weight_norm_interface.default", image, torch.rand(2, 1, 1, 1), 0
    yield "_int_mm.default", ints.to(torch.int8), ints.t().contiguous().to(torch.int8)
    yield "fake_quantize_per_tensor_affine.default", image, 0.1, 3, -128, 127
    yield (
        "fake_quantize_per_channel_affine.default",
        image,
        torch.rand(3),
        ints[0, :3].int(),
        1,
        -128,
        127,
    )
    for tensor in image, ints:
        yield "clamp_max.default", tensor, 1
        yield "floor_divide.Scalar", tensor, 3
    for name in (
        "detach_copy",
        "exponential",
        "fix",
        "lift_fresh_copy",
        "normal_functional",
        "uniform",
        "zero",
    ):
        yield f"{name}.default", image


def layers(most: int) -> Iterator[tuple[str, Case]]:
    """Yield the first samples of each layer that have a batch, in evaluation mode."""
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, "cpu", torch.float32, False, False)
        usable = (x for x in samples if x.forward_input and "no_batch" not in x.desc)
        for sample in itertools.islice(usable, most):
            made = sample.constructor_input
            layer = info.module_cls(*made.args, **made.kwargs).eval()
            model = _Layer(layer, sample.forward_input.args, sample.forward_input.kwargs)
            try:
                model(*model.example)  # which gives a lazy layer its weights
            except RuntimeError:  # a few samples need another default dtype
                continue
            yield info.name, Case(model.requires_grad_(False), model.example)


def with_dynamic_axes(case: Case) -> Case:
    return case._replace(dynamic_shapes=(tuple(_leading_axes(x, x.dim()) for x in case.args),))


class _Layer(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, args: object, kwargs: object) -> None:
        super().__init__()
        self.layer = layer
        leaves, self.spec = pytree.tree_flatten((args, kwargs))
        self.example = tuple(each.detach() for each in leaves if torch.is_tensor(each))
        self.constants = [... if torch.is_tensor(each) else each for each in leaves]

    def forward(self, *tensors: torch.Tensor) -> object:
        given = iter(tensors)
        args, kwargs = self.spec.unflatten([next(given) if x is ... else x for x in self.constants])
        return self.layer(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    """Under inference mode, a dispatch mode sees composite operators before they decompose."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self._seen: set[object] = set()
        self._pending: list[Call] = []

    def run(self, function: Any, args: Sequence[object], kwargs: dict[str, object]) -> None:
        with contextlib.suppress(Exception), torch.inference_mode(), self:
            function(*args, **kwargs)

    def decompose_all(self) -> None:
        while self._pending:
            call = self._pending.pop(0)
            for find in (internals.composite_kernel, internals.registered_decomposition):
                if function := find(call.function()):
                    self.run(function, *_copied((call.args, call.kwargs)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        tensors = [x for x in pytree.tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
        gives_tensors = any(map(torch.is_tensor, pytree.tree_leaves(result)))
        if gives_tensors and not func._schema.is_mutable and all(map(_is_ordinary, tensors)):
            call = Call(str(func), args, kwargs or {})
            key = call.operator, frozenset(call.traits())
            if key not in self._seen and func.namespace in ("aten", "prims"):
                self._seen.add(key)
                call = Call(call.operator, *_copied((call.args, call.kwargs)))
                self.calls[call.operator].append(call)
                self._pending.append(call)
        return result


def _most_varied(found: list[Call]) -> list[Call]:
    """Pick each call for the traits that it adds, and among equals the earliest."""
    is_pointwise = torch.Tag.pointwise in found[0].function().tags
    chosen: list[Call] = []
    covered: set[object] = set()
    while found and len(chosen) < (3 if is_pointwise else _MOST_CALLS):
        worth = [(len(x.traits() - covered), _is_roomy(x)) for x in found]
        # The first must have several elements along several axes, to show a wrong layout.
        scores = worth if chosen else [each[::-1] for each in worth]
        chosen.append(found.pop(scores.index(max(scores))))
        covered |= chosen[-1].traits()
    return chosen


def _is_roomy(call: Call) -> int:
    tensors = [each for each in pytree.tree_leaves(call.args) if torch.is_tensor(each)]
    return sum(min(2, sum(n > 1 for n in x.shape)) + x.is_floating_point() for x in tensors[:1])


def _kind(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return "tensor" if value.dim() else "scalar"
    if isinstance(value, list | tuple):
        return frozenset(map(_kind, value))
    if isinstance(value, int | float) and not isinstance(value, bool):
        return type(value).__name__, max(-1, min(2, value)) if isinstance(value, int) else value > 0
    return str(value)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    dtypes = torch.float32, torch.int64, torch.int32, torch.int8, torch.bool, torch.complex64
    return is_plain and tensor.dtype in dtypes and 0 < tensor.numel() <= _MOST_ELEMENTS


def _copied(arguments: Any) -> Any:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())

    with torch.inference_mode(False):
        return pytree.tree_map_only(torch.Tensor, copy, arguments)


def _is_size(name: str, value: object) -> bool:
    sizes = pytree.tree_leaves(value)
    are_small_ints = all(type(each) is int and each < 100 for each in sizes)
    return name in _SIZES and are_small_ints and any(each > 1 for each in sizes)


def _leading_axes(tensor: torch.Tensor, count: int) -> dict[int, object] | None:
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    return dict.fromkeys(axes[:count], Dim.AUTO) or None
