"""The functions of torch whose answers are forgiven, and those that tell a tensor's layout."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable
from types import CodeType

import torch

from .. import _compat
from . import internals


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The layout decides whether these give a view or a copy, which only a write tells apart.
VIEW_OR_COPY = _names("contiguous flatten ravel reshape reshape_as")
# These ask about layout and broadcasting, to choose among ways that compute the same values. With
# the first kind, the layout of the result depends on the way.
_CHOOSE_A_LAYOUT = _names(
    """to type_as unflatten view view_as einsum matmul __matmul__
    scaled_dot_product_attention multi_head_attention_forward"""
)
_KEEP_THE_LAYOUT = _names("copy_ dropout conv1d conv2d conv3d batch_norm group_norm rms_norm")
_GIVE_CONTIGUOUS = _names("addmm baddbmm bmm embedding layer_norm linear log_softmax softmax")
SAME_VALUES = _CHOOSE_A_LAYOUT | _KEEP_THE_LAYOUT | _GIVE_CONTIGUOUS
# These leave a slice out if it ends where its axis does. After a no, the slice is recorded.
INDEXING = _names("__getitem__ __setitem__")

CHOOSE_A_LAYOUT = VIEW_OR_COPY | _CHOOSE_A_LAYOUT
GIVE_CONTIGUOUS = _GIVE_CONTIGUOUS | {"mm", "native_layer_norm", "_softmax"}
_READ_A_LAYOUT = _names(
    """is_contiguous stride storage_offset dim_order is_set_to sym_is_contiguous sym_stride
    sym_storage_offset as_strided as_strided_ as_strided_copy as_strided_scatter data_ptr _base
    _is_view storage untyped_storage"""
)
_HOMES = torch, torch.Tensor, torch._C.TensorBase, torch.nn.functional, torch._C._nn, torch.special


def own_name(function: object) -> str:
    """The name of one of torch's own functions or operators. Empty for a namesake."""
    name = _compat.name_of_function(function)
    if isinstance(function, torch._ops.OpOverloadPacket):
        return name if function._qualified_op_name.startswith("aten::") else ""
    if isinstance(function, _compat.OpOverload):
        return name if function.namespace == "aten" else ""
    if inspect.isfunction(function):
        return name if function.__code__.co_filename.startswith(_compat.TORCH_FOLDER) else ""
    return name if any(function is each for each in _functions_called(name)) else ""


@functools.lru_cache(4096)
def _functions_called(name: str) -> tuple[object, ...]:
    return tuple(inspect.getattr_static(home, name, None) for home in _HOMES)


def reads_a_layout(function: object) -> bool:
    """Whether a function reads strides. A name suffices, as a namesake only binds more."""
    return _compat.name_of_function(function) in _READ_A_LAYOUT


def may_compare_identities(running: Iterable[tuple[CodeType, dict[str, object]]]) -> bool:
    """Whether code, or a function that it names among its globals, could ask `y is x`.

    No hook sees that question, and `x.contiguous() is x` tells the layout.
    """
    for code, variables in running:
        if internals.is_users(code.co_filename):
            named = filter(inspect.isfunction, map(variables.get, code.co_names))
            codes = [code, *(each.__code__ for each in named)]
            if any(_compares_identities(x) for x in codes if internals.is_users(x.co_filename)):
                return True
    return False


@functools.lru_cache(4096)
def _compares_identities(code: CodeType) -> bool:
    instructions = list(dis.get_instructions(code))
    for before, each in itertools.pairwise(instructions):
        if each.opname == "IS_OP" and before.opname != "LOAD_CONST":
            return True
        if each.opcode in dis.hasname and each.argval in ("id", "is_", "is_not"):
            return True
    return any(map(_compares_identities, filter(inspect.iscode, code.co_consts)))
