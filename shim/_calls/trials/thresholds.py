"""Find the numbers at which a program or its model starts to do something else, such as a window.

A trial at sizes below such a number cannot show a difference that lies beyond it.
"""

from __future__ import annotations

import operator
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ... import _compat
from ..._specs.programs.inputs import traced_inputs
from ..._specs.programs.symbols import sizes_of
from ..graph.nodes import NodeInfo, value_of
from ..graph.programs import Graphs
from ..sizes.contract import Contract
from ..sizes.expressions import Place, numbers_in
from ..sizes.internals import is_users
from ..sizes.search import SizeSearch
from ..sizes.shape_env import Symbols

# What compares positions with a number, or cuts a tensor at one. A size counts as a position.
_CUTTING = frozenset(
    """lt le gt ge eq ne sym_min sym_max mod floordiv remainder fmod floor_divide clamp clamp_min
    clamp_max tril triu narrow topk unfold split""".split()  # noqa: SIM905
)
_SHIFTING = frozenset({"add", "sub", "rsub", "div"})  # as in `key > query - window`
_LEAST = 4  # the ordinary samples are beyond any smaller number
_MOST = 2**31  # a larger number stands for no limit


def in_program(
    program: ExportedProgram, contract: Contract, search: SizeSearch
) -> dict[Place, set[int]]:
    """Return, for each dim, the numbers that the graph and the contract compare it with."""
    symbols = Symbols(traced_inputs(program))
    found: dict[Place, set[int]] = {dim: set() for dim in search.example}
    pairs = [(each.holds, list(numbers_in(each.holds))) for each in contract.guards]
    for node in Graphs(program).nodes():
        numbers = _worth_trying(_numbers_of(node))
        if numbers:
            pairs.append((tuple(map(symbols.restate_or_none, _sizes_cut_by(node))), numbers))
    for sizes, numbers in pairs:
        for dim in search.dims_in(sizes):
            found[dim].update(_worth_trying(numbers))
    return found


def _numbers_of(node: torch.fx.Node) -> list[object]:
    name = NodeInfo(node).name.strip("_") if node.op == "call_function" else ""
    if name in ("slice", "slice_copy"):
        return list(node.args[2:4])
    value = value_of(node)
    is_position = torch.is_tensor(value) and not value.is_floating_point()
    is_cut = name in _CUTTING or (name in _SHIFTING and is_position)
    return [*node.args, *node.kwargs.values()] if is_cut else []


def _sizes_cut_by(node: torch.fx.Node) -> list[object]:
    sizes = [size for each in node.all_input_nodes for size in sizes_of(value_of(each))]
    if NodeInfo(node).name.startswith("slice"):
        return [sizes[NodeInfo(node).arguments["dim"]]] if len(node.all_input_nodes) == 1 else []
    return sizes


def _worth_trying(values: Collection[object]) -> list[int]:
    whole = [x for x in values if type(x) is int or (type(x) is float and x.is_integer())]
    return [abs(int(each)) for each in whole if _LEAST <= abs(each) < _MOST]


class Question(NamedTuple):
    """A test of a size against a number, which the model has made in eager."""

    size: object
    number: int


Questions = dict[tuple[str, int, int, int], Question]  # by file, line, instruction and repetition


class QuestionsNoted(torch.overrides.TorchFunctionMode):
    """Notes the numbers that a model sets against its sizes, in a branch that no trace has taken.

    It watches each size up to `most`, since a trial's dynamic sizes are small.
    """

    def __init__(self, most: int) -> None:
        super().__init__()
        self.questions: Questions = {}
        self._most = most
        self._repetitions = Counter[tuple[str, int, int]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = _compat.name_of_function(func).strip("_")
        if type(result) is torch.Size:
            return torch.Size(map(self._watched, result))
        if name == "size":
            return self._watched(result)
        if name == "numel" and type(result) is int:
            return _Size(result, self)
        if name == "len":  # Python makes a plain int of its result
            self.note(result, *_asker().f_code.co_consts)
        elif name == "getitem" and result.numel() in (0, args[0].numel()):  # too short to be cut
            slices = [each for each in pytree.tree_leaves(args[1]) if isinstance(each, slice)]
            self.note(args[0].numel(), *(x for each in slices for x in (each.start, each.stop)))
        elif name in _CUTTING and torch.is_tensor(args[0]):
            self.note(args[0].numel(), *args[1:], *(kwargs or {}).values())
        return result

    @contextmanager
    def active(self) -> Iterator[None]:
        with self, nullcontext() if _compat.INDEXING_REACHES_MODES else _SlicesNoted(self):
            yield

    def note(self, size: object, *numbers: object) -> None:
        for number in (abs(x) for x in numbers if type(x) is int and 2 <= abs(x) < _MOST):
            frame = _asker()
            place = frame.f_code.co_filename, frame.f_lineno, frame.f_lasti
            self._repetitions[place] += 1
            self.questions[(*place, self._repetitions[place])] = Question(size, number)

    def _watched(self, size: int) -> int:
        return _Size(size, self) if type(size) is int and 2 <= size <= self._most else size


class _SlicesNoted(TorchDispatchMode):
    """Notes the bounds of slices, on a release that hides indexing from a function mode."""

    def __init__(self, notes: QuestionsNoted) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._notes = notes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.slice.Tensor and result.numel() in (0, args[0].numel()):
            self._notes.note(int(args[0].numel()), *args[2:4])
        return result


def _asker() -> Any:
    frame = sys._getframe()
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


class _Size(int):
    """A size, or a number computed from one, that tells what it is compared with."""

    notes: QuestionsNoted

    def __new__(cls, value: int, notes: QuestionsNoted) -> _Size:
        size = super().__new__(cls, value)
        size.notes = notes
        return size

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def _method(name: str, is_test: bool, is_arithmetic: bool) -> Callable[[_Size, object], object]:
    plain = getattr(int, name)

    def method(size: _Size, other: object) -> object:
        result = plain(size, other)
        if is_test:
            size.notes.note(int(size), other)
        return _Size(result, size.notes) if is_arithmetic and type(result) is int else result

    return method


def _special_methods() -> Iterator[tuple[str, bool, bool]]:
    for each in operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne:
        yield f"__{each.__name__}__", True, False
    for name in "mod", "floordiv":
        yield f"__{name}__", name == "mod", True
    for name in "add", "radd", "sub", "rsub", "mul", "rmul":
        yield f"__{name}__", name.endswith("sub"), True


for _name, _is_test, _is_arithmetic in _special_methods():
    setattr(_Size, _name, _method(_name, _is_test, _is_arithmetic))
