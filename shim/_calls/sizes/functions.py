"""The functions of torch whose answers are forgiven, and those that tell a tensor's layout."""

from __future__ import annotations

import functools
import inspect

import torch

from ... import _compat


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
    """Return the name of one of torch's own functions or operators, or nothing for a namesake."""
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
    """Tell whether a function reads strides. A namesake would only make the contract stricter."""
    return _compat.name_of_function(function) in _READ_A_LAYOUT
