"""Find the inputs whose dtype has decided something that the graph does not decide again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..._compat import Operator, name_of_function
from .provenance import Origin, Read, Storage, reached_by, storage_of, tensors_in

# The functions and attributes that tell a dtype, and those that tell only its kind.
TELL_THE_KIND = frozenset({"is_floating_point", "is_complex"})
TELL = TELL_THE_KIND | {"dtype", "is_signed", "element_size", "itemsize", "nbytes", "result_type"}
_CASTS = frozenset(
    "type_as float double half bfloat16 long int short char byte bool cfloat cdouble".split()  # noqa: SIM905
)
_MAY_CAST = frozenset({"to", "type", "as_tensor", "asarray"})
_KEEP_ANY_DTYPE = frozenset({"clone", "_unsafe_view", "_assert_tensor_metadata"})


class Recorded(NamedTuple):
    """An operator that has become a node of the graph."""

    operator: Operator
    arguments: object


# The tensor is kept alive, so that no other storage gets its address. A read that is not exact
# tells only whether a dtype is of floats, or complex.
_Origin = Origin[tuple[Storage, torch.Tensor]]


class Dtypes:
    """Follows, through one trace, which tensors the dtype of each other follows from."""

    def __init__(self) -> None:
        self._origins: dict[Storage, _Origin] = {}
        self._reads: list[tuple[_Origin, Read]] = []

    def note_call(self, name: str, arguments: object, result: object) -> None:
        """Note that a function has made a result."""
        given = [(self._origin_of(each), each.dtype) for each in tensors_in(arguments)]
        if _names_a_dtype(name, arguments):
            given = given[1:] if name in ("type_as", "to") else []
        for tensor in tensors_in(result):
            if storage_of(tensor) not in self._origins:  # a view has the origin of its base
                sources = ((x, _follows_exactly(dtype, tensor.dtype)) for x, dtype in given)
                self._origin_of(tensor).sources = [(x, y) for x, y in sources if y is not None]

    def note_wrapper(self, wrapper: object, wrapped: object) -> None:
        for each in tensors_in(wrapper):
            self._origin_of(each).sources = [
                (self._origin_of(x), True) for x in tensors_in(wrapped)
            ]

    def note_read(self, tensors: object, read: Read) -> None:
        self._reads += [(self._origin_of(each), read) for each in tensors_in(tensors)]

    def reads_by_storage(self) -> dict[Storage, Read]:
        """Return the strictest read that each storage's dtype has gone into."""
        found: dict[Storage, Read] = {}
        exact_first = sorted(self._reads, key=lambda each: not each[1].is_exact)
        for (storage, _), read in reached_by(exact_first):
            if storage not in found or read.is_exact > found[storage].is_exact:
                found[storage] = read
        return found

    def _origin_of(self, tensor: torch.Tensor) -> _Origin:
        storage = storage_of(tensor)
        if storage not in self._origins:
            self._origins[storage] = Origin((storage, tensor))
        return self._origins[storage]


def is_fixed_by(name: str, arguments: object, recorded: Sequence[Recorded]) -> bool:
    """Return whether a call may have written the traced dtypes into the graph.

    `recorded` are the operators that the call has become. If torch chose them, or one of their
    arguments, by a dtype, then the graph may be wrong for an input of another dtype.
    """
    if name in ("new", "new_tensor"):  # they make a constant of their tensor's dtype
        return True
    computing = [each for each in recorded if not _keeps_any_dtype(each.operator)]
    if not computing:  # a cast to the dtype that a tensor has leaves no operator
        return (name in _CASTS or name in _MAY_CAST) and _names_a_dtype(name, arguments)
    if len(computing) > 1:
        return True
    is_plain_cast = name in _CASTS and name != "type_as"
    own_choice = set(_dtypes_in(computing[0].arguments)) - set(_dtypes_in(arguments))
    return bool(own_choice) and not is_plain_cast


def _keeps_any_dtype(operator: Operator) -> bool:
    name = name_of_function(operator)
    return name in _KEEP_ANY_DTYPE or (operator.is_view and name not in ("to", "lift_fresh"))


def _names_a_dtype(name: str, arguments: object) -> bool:
    """Return whether the call says which dtype its result has, outright or by another tensor."""
    if name in _CASTS or (name == "to" and len(tensors_in(arguments)) > 1):
        return True
    return any(_dtypes_in(arguments))


def _dtypes_in(value: object) -> Iterator[torch.dtype]:
    if isinstance(value, torch.dtype):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _dtypes_in(each)


def _follows_exactly(given: torch.dtype, result: torch.dtype) -> bool | None:
    """Return whether the result's dtype follows an argument's exactly, and not only in kind.

    None if no change does, as with a comparison or `argmax`.
    """
    if _rank(given) > _rank(result):
        return True if given.is_complex and result.is_floating_point else None
    return _rank(given) >= 2 or _rank(result) < 2


def _rank(dtype: torch.dtype) -> int:
    """Return the place of a dtype's kind in torch's promotion: bool, integer, float, complex."""
    if dtype.is_complex or dtype.is_floating_point:
        return 3 if dtype.is_complex else 2
    return int(dtype is not torch.bool)
