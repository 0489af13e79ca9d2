"""Tell a wrong result from one that is rounded in another way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ... import _compat
from .running import generator_states

_HALVES = (torch.float16, torch.bfloat16)
_WIDER = {**dict.fromkeys((*_HALVES, torch.float32), torch.float64), torch.cfloat: torch.cdouble}
_MOST_SAMPLED = 2**16


class Exact(NamedTuple):
    """The results of a run in float64, by path."""

    results: Mapping[str, Any]
    # A right result may be this many times further from `results` than the reference is.
    leeway: int
    # The largest relative error of the reference that counts. If `results` were wrong, the
    # reference would seem far off, and that would excuse any error.
    most_rounding: float


class Tolerance(NamedTuple):
    """How far two results may differ. Without `rtol` and `atol`, their values decide."""

    rtol: float | None = None
    atol: float | None = None
    slack: int = 1  # multiplies the default limits for float32 and float64
    is_free_of_chance: bool = False  # no compared result depends on a random number
    sides: tuple[str, str] = ("program", "model")  # what messages call the two

    def differences(
        self,
        actual: Mapping[str, Any],
        expected: Mapping[str, Any],
        run_in_float64: Callable[[], Mapping[str, Any]],
    ) -> Iterator[tuple[str, str]]:
        """Yield each path that differs, and how. The reference runs again only if one seems to."""
        exact = functools.cache(lambda: _exact_results(run_in_float64, self.is_free_of_chance))
        one, other = self.sides
        for path in {**expected, **actual}:
            if path not in actual or path not in expected:
                yield path, f"only the {one if path in actual else other} returns it"
                continue
            ours = actual[path]
            theirs = expected[path]
            if isinstance(ours, float) and isinstance(theirs, float):
                ours, theirs = torch.tensor([ours, theirs], dtype=torch.float64)
            if outline(ours) != outline(theirs):
                yield path, f"the {one} gives {outline(ours)}, the {other} {outline(theirs)}"
            elif torch.is_tensor(theirs):
                text = _difference(ours, theirs, self)
                is_default = self.rtol is None and self.atol is None
                if text and not (is_default and _is_as_near(ours, theirs, exact(), path)):
                    yield path, text

    def limits_for(self, expected: torch.Tensor) -> tuple[float, float]:
        """Return `rtol` and `atol` for a result. By default `atol` follows its values."""
        if not is_inexact(expected):
            return 0, 0
        rtol, atol, slack, *_ = self
        coarse = 2 * torch.finfo(expected.dtype).eps
        if rtol is None and atol is None:
            return max(1e-5 * slack, coarse), max(5e-5 * slack, coarse) * _typical(expected)
        unscaled = max(1e-5, coarse)
        return unscaled if rtol is None else rtol, unscaled if atol is None else atol


def outline(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)


def is_inexact(value: Any) -> bool:
    return torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())


def in_float64(value: object) -> Any:
    """Return a tensor or a dtype of floats in double precision. Any other value stays."""
    if torch.is_tensor(value):
        return value.to(_WIDER.get(value.dtype, value.dtype))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def largest_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
    return float(_distance(actual[wrong], expected[wrong]).max()) if wrong.any() else 0.0


def _difference(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> str | None:
    # Most results are exactly equal, and this test is much quicker than the one below.
    if is_inexact(expected) and torch.equal(actual, expected):
        return None
    rtol, atol = tolerance.limits_for(expected)
    if is_inexact(expected):
        wrong = ~torch.isclose(in_float64(actual), in_float64(expected), rtol, atol, equal_nan=True)
    else:
        wrong = actual != expected
    if not wrong.any():
        return None
    error = largest_error(actual[wrong], expected[wrong])
    return f"the largest error is {error:.3g} (rtol={rtol:g}, atol={atol:.3g})"


def _is_as_near(
    actual: torch.Tensor, expected: torch.Tensor, exact: Exact | None, path: str
) -> bool:
    """Return whether `actual` is about as near to the result in float64 as `expected` is."""
    truth = exact.results.get(path) if exact else None
    if exact is None or not torch.is_tensor(truth) or truth.shape != expected.shape:
        return False
    if not is_inexact(expected):
        return bool(((actual == expected) | (actual == truth)).all())
    # An infinity, or the `finfo.min` of a mask, must be the same as in one of the two.
    is_ordinary = _is_ordinary(expected) & truth.isfinite()
    odd = [in_float64(each)[~is_ordinary] for each in (actual, expected, truth)]
    matches = [torch.isclose(odd[0], each, 1e-2, 0, equal_nan=True) for each in odd[1:]]
    if not (matches[0] | matches[1]).all():
        return False
    scale = truth.abs() + _typical(expected)
    nearest = torch.minimum(_distance(actual, truth), _distance(actual, expected))
    ours = (nearest / scale)[is_ordinary]
    theirs = (_distance(expected, truth) / scale)[is_ordinary].clamp(max=exact.most_rounding)
    rounding = 2 * torch.finfo(expected.dtype).eps
    return not len(ours) or all(
        torch.linalg.vector_norm(ours, order)
        <= torch.linalg.vector_norm(exact.leeway * theirs + rounding, order)
        for order in (2, torch.inf)
    )


def _distance(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if one.is_complex() else torch.float64
    return (one.to(wide) - other.to(wide)).abs()


def _is_ordinary(tensor: torch.Tensor) -> torch.Tensor:
    sizes: torch.Tensor = in_float64(tensor).abs()
    return sizes < torch.finfo(tensor.dtype).max / 2


def _typical(tensor: torch.Tensor) -> float:
    """Return the lower quartile of the magnitudes, which zeros and a mask's values leave alone."""
    sample = tensor.detach().flatten()[:: 1 + 2 * (tensor.numel() // _MOST_SAMPLED)]
    sizes = in_float64(sample).abs()[_is_ordinary(sample) & (sample != 0)]
    return float(sizes.quantile(0.25)) if len(sizes) else 1.0


def _exact_results(run: Callable[[], Mapping[str, Any]], is_free_of_chance: bool) -> Exact | None:
    """Run the reference in float64. None if it cannot, or draws numbers that differ by dtype."""
    try:
        with _Float64Mode() as mode:  # type: ignore[no-untyped-call]
            results = run()
    except Exception:
        return None
    if mode.is_random and not is_free_of_chance:
        return None
    return Exact(results, 3, 0.1) if mode.saw_halves else Exact(results, 16, 1e-3)


class _Float64Mode(TorchDispatchMode):
    """Runs torch's operators in float64. A written tensor keeps its dtype, and so does a view."""

    saw_halves = False
    is_random = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        leaves = pytree.tree_leaves(call)
        self.saw_halves |= any(getattr(each, "dtype", each) in _HALVES for each in leaves)
        if _compat.schema_of(func).is_mutable and args and is_inexact(args[0]):
            call = pytree.tree_map(lambda x: x.to(args[0].dtype) if is_inexact(x) else x, call)
        elif func.namespace not in ("aten", "prims"):
            # A custom kernel may misread doubles, and a wrong run here would excuse any error.
            call = pytree.tree_map(_without_doubles, call)
        elif not func.is_view:
            call = pytree.tree_map(in_float64, call)
        result, is_random = run_noting_chance(func, lambda: func(*call[0], **call[1]))
        self.is_random |= is_random
        return result


def _without_doubles(value: object) -> object:
    return value.float() if torch.is_tensor(value) and value.dtype is torch.float64 else value


def run_noting_chance(operator: object, run: Callable[[], Any]) -> tuple[Any, bool]:
    """Run an operator, and say whether it has drawn random numbers.

    The tag alone does not tell, since attention and dropout have it at a rate of 0 too.
    """
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return run(), False
    before = generator_states()
    return run(), before != generator_states()
