"""The private names of torch that only this folder needs."""

from __future__ import annotations

import functools
import inspect
import itertools
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from ..._compat import RELEASE, SHIM_FOLDER, TORCH_FOLDER, never_compile
from ..._patching.swap import swap

HOOK_FILES = (
    os.path.join(SHIM_FOLDER, "_patching", "swap.py"),
    os.path.join(SHIM_FOLDER, "_calls", "sizes", "hooks.py"),
    os.path.join(SHIM_FOLDER, "_calls", "sizes", "arithmetic.py"),
    os.path.join(SHIM_FOLDER, "_calls", "sizes", "code.py"),
)
HAS_FUNCTION_MODE = RELEASE >= (2, 4)
_TURBINE = os.path.join("", "iree", "turbine", "")
_LIBRARIES = (TORCH_FOLDER, SHIM_FOLDER, "<eval_with_key", "<frozen", "<string>")
# The files whose frames only pass a question on, from the code that asks it to a hook.
_PASSING_ON = (
    *HOOK_FILES,
    __file__,
    *(TORCH_FOLDER + name for name in ("__init__.py", "overrides.py", "_tensor.py")),
    os.path.join(TORCH_FOLDER, "_export", "non_strict_utils.py"),
    os.path.join(TORCH_FOLDER, "_dynamo", "eval_frame.py"),
)
# The parts of torch that make up its tracers. The others, such as `nn`, are part of a model.
_TRACERS = tuple(
    TORCH_FOLDER + x for x in ("_", "fx", "export", "utils", "distributed", "autograd")
)
_INTERPRETER = "variables", "utils.py", "symbolic_convert.py"
_DYNAMO = tuple(os.path.join(TORCH_FOLDER, "_dynamo", each) for each in _INTERPRETER)


def model_stack() -> list[Any]:
    """Return the frames of the model's code that dynamo is interpreting, if it is."""
    from torch._guards import TracingContext

    return list(TracingContext.extract_stack())


def hide_wrappers() -> None:
    """Keep torch from blaming a hook for a guard, and dynamo from compiling a hook's wrapper."""
    from torch.fx.experimental.symbolic_shapes import uninteresting_files

    uninteresting_files().update(HOOK_FILES)
    never_compile(*filter(inspect.iscode, swap.__code__.co_consts))


@functools.lru_cache
def is_users(filename: str) -> bool:
    """Return whether a file is the user's, and not torch's, the shim's or a wrapper's."""
    is_standard = os.path.dirname(filename) == os.path.dirname(os.__file__)
    return not (is_standard or _TURBINE in filename or filename.startswith(_LIBRARIES))


def is_foreign(frame: FrameType) -> bool:
    """Return whether a frame runs other code than torch's, the shim's or Python's own."""
    filename = frame.f_code.co_filename
    if filename == "<string>":  # a method that a dataclass has generated, or `python -c`
        return not str(frame.f_globals.get("__name__")).startswith(("torch.", "namedtuple_"))
    return is_users(filename)


def is_asked_by_the_model(*, or_by_dynamo: bool = True) -> bool:
    """Return whether the calling hook was reached from the model's code, and not a tracer's."""
    frame = sys._getframe()
    while frame.f_back and _passes_on(frame):
        frame = frame.f_back
    filename = frame.f_code.co_filename
    if filename.startswith(_DYNAMO):  # it interprets the model's code
        return or_by_dynamo
    return not filename.startswith((*_TRACERS, SHIM_FOLDER, "<eval_with_key"))


def _passes_on(frame: FrameType) -> bool:
    code = frame.f_code
    is_torchs_mode = code.co_name == "__torch_function__" and not is_users(code.co_filename)
    return is_torchs_mode or code.co_filename in _PASSING_ON


def is_asked_by_dtensor() -> bool:
    """Return whether DTensor is the caller, which copies a shard's strides into its own records."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    distributed = (
        os.path.join(TORCH_FOLDER, "distributed"),
        os.path.join(SHIM_FOLDER, "_ranks", "trace"),
    )
    return any(
        x.startswith(distributed) for x in itertools.takewhile(lambda x: not is_users(x), files)
    )


@contextmanager
def fake_mode() -> Iterator[None]:
    """Compute on fake tensors, unseen by any tracer, transform or autocast of the caller's."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.utils._python_dispatch import _disable_current_modes

    with (
        _silenced("torch._subclasses.fake_tensor"),  # it logs a traceback for each refused size
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        # A fallback would run the real kernel.
        FakeTensorMode(allow_fallback_kernels=False, shape_env=ShapeEnv()),
    ):
        yield


@contextmanager
def _silenced(logger: str) -> Iterator[None]:
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logging.getLogger(logger).addFilter(is_of_another_thread)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(is_of_another_thread)


def only_computes_tensors(operator: Any) -> bool:
    """Return whether an operator only computes tensors. Others print, seed or open files."""
    # A fake tensor never reaches the real kernel of a collective.
    if operator.namespace == "_c10d_functional":
        return bool(operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta))
    schema = operator._schema
    returns = [str(each.type) for each in schema.returns]
    takes = {str(each.type) for each in schema.arguments}
    return bool(
        operator.namespace in ("aten", "prims")
        and torch._C._dispatch_has_kernel(operator.name())  # not a builtin of TorchScript
        and returns
        and all("Tensor" in each for each in returns)
        # A string without a tensor may be a file's name.
        and ("str" not in takes or "Tensor" in takes)
    )
