"""`Dim.AUTO`, `Dim.DYNAMIC` and `Dim.STATIC` for the releases that lack them.

A named `Dim` gives an axis a symbol, then demands that tracing learnt nothing about it. A hint
is the symbol without the demand. So a hint is traced as a named dim, and its constraint is
dropped just before torch checks it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.export import Dim

from ... import _compat
from ..dynamic_shapes.dims import DimHint, HintType
from .state import current

if TYPE_CHECKING:
    from torch._guards import Source
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

AUTO = DimHint(HintType.AUTO)
DYNAMIC = DimHint(HintType.DYNAMIC)
STATIC = DimHint(HintType.STATIC)

_UNCONSTRAINED = "_shim_auto_"


def with_bounds(hint: Any, min: int | None = None, max: int | None = None) -> DimHint:
    """Call one of torch's hints with bounds, as in `Dim.AUTO(max=64)`."""
    return DimHint(HintType[hint.name])(min, max)


def unconstrained_dim(number: int) -> object:
    """Return a named dim that stands for a hint. `relax` knows it by its name."""
    return Dim(f"{_UNCONSTRAINED}{number}")


def relax(
    produce_guards: Callable[..., Any], shape_env: ShapeEnv, *args: Any, **options: Any
) -> Any:
    """Let torch check its guards, without the constraints of the dims that stand for hints."""
    names = shape_env.source_name_to_debug_name
    free = {source for source, name in names.items() if name.startswith(_UNCONSTRAINED)}
    if current.get() is None:
        return produce_guards(shape_env, *args, **options)
    for source in free:  # torch's solver reasons about every source that has a name
        del names[source]
    if free:
        _, sources, *_ = args
        for source, context in zip(sources, options["input_contexts"], strict=True):
            for axis in range(len(getattr(context, "constraint_sizes", ()))):
                if f"{source.name()}.size()[{axis}]" in free:
                    context.constraint_sizes[axis] = None
        equalities = options.get("equalities_inputs")
        if equalities:
            options["equalities_inputs"] = _Equalities(equalities, free)
    try:
        return produce_guards(shape_env, *args, **options)
    finally:
        # To suggest `batch = 2 * _batch` the solver looks up a name, which no hint has.
        congruences = getattr(shape_env.dim_constraints, "_congruences", {})
        for symbol in list(congruences):
            if names.keys().isdisjoint(map(_compat.source_name, shape_env.var_to_sources[symbol])):
                del congruences[symbol]


def skip_fixed_axes(
    process: Callable[..., Any],
    fake_mode: object,
    graph_module: torch.fx.GraphModule,
    num_lifted_params_buffers: int,
    example_inputs: list[Any],
) -> object:
    """Leave out the constraints on axes that have become static.

    Torch takes it for granted that an axis with a named dim has stayed symbolic.
    """
    constraints = graph_module.meta.get("input_shape_constraints")
    if current.get() and constraints:
        inputs = [node for node in graph_module.graph.nodes if node.op == "placeholder"]
        user_inputs = inputs[num_lifted_params_buffers:]
        traced = dict(zip(map(id, example_inputs), user_inputs, strict=False))
        constraints[:] = [
            each
            for each in constraints
            if type(traced[each["t_id"]].meta["val"].shape[each["dim"]]) is not int
        ]
    return process(fake_mode, graph_module, num_lifted_params_buffers, example_inputs)


@dataclass(frozen=True)
class _Equalities:
    """The relations that the spec declares, and any other that involves a hinted axis."""

    declared: Any
    free: set[str]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.declared, name)

    def is_equal(self, one: Source, other: Source) -> bool:
        return self._either_is_free(one, other) or self.declared.is_equal(one, other)

    def is_derived(self, one: Source, other: Source, relation: object) -> bool:
        return self._either_is_free(one, other) or self.declared.is_derived(one, other, relation)

    def _either_is_free(self, one: Source, other: Source) -> bool:
        return any(_compat.source_name(each) in self.free for each in (one, other))
