"""Attach a program's check to the modules that are made from it.

The check wraps `forward` on a class that the module has to itself. So it comes after the user's
pre-hooks and inside a `forward` that they put in its place, and it outlives `uninstall`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ... import _compat
from ..._errors import CallError
from ..._patches import is_in_force
from ..._patches.steps import step
from ..._specs.arguments.call import Arguments
from ..._specs.programs.inputs import has_call, traced_inputs
from . import internals, submodules
from .calls import CallCheck, has_proxy
from .compiling import TraceableCheck
from .guard_node import GuardsFn


def module(
    make: Callable[..., Any], self: ExportedProgram, /, *args: object, **options: object
) -> object:
    """Make a program's module as torch does, and put our check in the place of torch's."""
    if not (has_call(self) and is_in_force("module-calls")):
        return make(self, *args, **options)
    check = TraceableCheck(CallCheck(self))
    wants_guards = bool(args[0] if args else options.get("check_guards", True))
    try:
        made = make(self, *args, **options)
    except Exception:
        if not (check.check.replaces_torch_checks and _compat.MODULE_HAS_GUARDS):
            raise
        made = make(self, check_guards=False)  # torch cannot print every guard
    torch_check = internals.take_input_check(made)
    if check.check.sizes and hasattr(made, _compat.GUARDS_FN):
        setattr(made, _compat.GUARDS_FN, GuardsFn(check, getattr(made, _compat.GUARDS_FN).forward))
    _attach_to_graph_module(made, check, wants_guards, torch_check)
    return made


def unflatten(
    init: Callable[..., Any],
    self: Any,
    export_module: ExportedProgram,
    *args: object,
    **options: object,
) -> None:
    """Unflatten a program as torch does, and make the module check its calls."""
    init(self, export_module, *args, **options)
    _own_the_meta(self, export_module)
    if has_call(export_module):
        _attach_to_unflattened(self, export_module)


@step("unflatten-meta")
def _own_the_meta(module: Any, program: ExportedProgram) -> None:
    """Give an unflattened module its own `meta`. Torch stores the module in the program's."""
    module.meta = dict(module.meta)
    program.graph_module.meta.pop("unflattened_module", None)


def check_of(model: object) -> CallCheck | None:
    """Return the check of a module made from a program, unless its `forward` was replaced."""
    check = getattr(getattr(model, "forward", None), "check", None)
    return check if isinstance(check, CallCheck) else None


def _install(cls: Any, check: CallCheck, checked: Any) -> None:
    """Make `checked` the `forward` of a class, and let others find its check on it."""
    if check.reads.refills:
        checked = _refilling(checked, check)
    functools.update_wrapper(checked, cls.forward)
    checked.check = check
    # `bind` reads the model's signature from here
    checked.recorded = check.signature
    cls.forward = checked


def _is_symbolic(*arguments: object) -> bool:
    """Return whether fx is tracing the call. It skips the pre-hook in which torch has its check."""
    return not torch.compiler.is_dynamo_compiling() and has_proxy(pytree.tree_leaves(arguments))


def _refilling(forward: Callable[..., object], check: CallCheck) -> Callable[..., object]:
    def forward_and_refill(self: object, /, *args: object, **kwargs: object) -> object:
        result = forward(self, *args, **kwargs)
        check.refill(args, kwargs, result)
        return result

    return forward_and_refill


def _attach_to_graph_module(
    module: torch.fx.GraphModule,
    traceable: TraceableCheck,
    wants_guards: bool,
    torch_check: Callable[..., Any] | None = None,
) -> None:
    """Make a graph module check its calls, also after it is recompiled.

    Fx gives each graph module a class, and writes its `forward` anew when it recompiles.
    """
    cls: Any = type(module)
    base = cls.__base__
    check = traceable.check
    # Holds the newest `forward`, since the check recompiles a module whose groups it renames.
    latest: dict[str, Callable[..., Any]] = {}
    runs_torch_check = torch_check and not (wants_guards and check.replaces_torch_checks)

    def wrap_forward(module: torch.fx.GraphModule) -> None:
        if _compat.input_spec_of(module) != check.in_spec:  # a pass has given it other inputs
            return
        latest["forward"] = cls.forward
        is_guarded = any(node.target == _compat.GUARDS_FN for node in module.graph.nodes)
        sizes = wants_guards and not (is_guarded and check.sizes)

        def checked(self: Any, /, *args: object, **kwargs: object) -> Any:
            if self.validate_inputs:
                args, kwargs = traceable(args, kwargs, sizes, torch_check, self)
                if runs_torch_check and torch_check is not None and not _is_symbolic(args, kwargs):
                    torch_check(self, args, kwargs)
            return latest["forward"](self, *args, **kwargs)

        _install(cls, check, checked)

    def recompile(self: torch.fx.GraphModule) -> Any:
        code = base.recompile(self)
        wrap_forward(self)
        return code

    def keep_check(copy: Callable[..., Any]) -> Callable[..., Any]:
        def copy_checked(self: torch.fx.GraphModule, *memo: object) -> Any:
            copied = copy(self, *memo)
            _attach_to_graph_module(copied, traceable, wants_guards)
            return copied

        return copy_checked

    cls.recompile = recompile
    # This is the attribute by which users switch off torch's check of inputs.
    cls.validate_inputs = True
    cls.__copy__ = keep_check(base.__copy__)
    cls.__deepcopy__ = keep_check(base.__deepcopy__)
    wrap_forward(module)


@step("unflattened-calls")
def _attach_to_unflattened(module: Any, program: ExportedProgram) -> None:
    """Make an unflattened module check its calls, by giving it a class of its own."""
    check = CallCheck(program)
    meta = program.graph_module.meta
    base = type(module)
    forward = base.forward
    switch = "check_input_constraints"
    members: dict[str, object] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    # Make torch's own check see `validate_inputs` as false. The value that the user sets switches
    # ours.
    if check.replaces_torch_checks:
        members[switch] = property(
            lambda _: False, lambda self, on: vars(self).update({switch: on})
        )
    # On the earlier releases an unflattened module has no `meta`.
    vars(module).setdefault("meta", {})
    module.__class__ = type(base.__name__, (base,), members)
    bridges = is_in_force("adapter-signature")
    traceable = TraceableCheck(check)

    def torch_check(self: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if set(kwargs) != set(check.keywords) or _is_for_adapter(check, args, kwargs):
            # Torch's `forward` refuses such a call before it runs anything.
            forward(self, *args, **kwargs)
        internals.check_sizes_of_unflattened(self, args, kwargs)

    def checked(self: Any, /, *args: object, **kwargs: object) -> Any:
        # When fx traces a module, it passes proxies for the flat inputs, which cannot be checked.
        if not torch.compiler.is_dynamo_compiling() and has_proxy(args):
            return forward(self, *args, **kwargs)
        if self.flat_args_adapter is not None and _is_for_adapter(check, args, kwargs):
            if not bridges:
                return forward(self, *args, **kwargs)
            args, kwargs = _adapted(self, check, self.meta or meta, args, kwargs)
        args, kwargs = traceable(args, kwargs, self.__dict__[switch], torch_check, self)
        if torch.compiler.is_dynamo_compiling():
            return forward(self, *args, **kwargs)
        with submodules.unchecked():
            return forward(self, *args, **kwargs)

    _install(type(module), check, checked)
    if check.sizes:
        submodules.attach(module, check.sizes, traced_inputs(check.program))


def _is_for_adapter(check: CallCheck, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Return whether torch would give the call to the adapter, as only its structure differs."""
    if set(kwargs) != set(check.keywords):
        return False
    ordered = {name: kwargs[name] for name in check.keywords}
    return bool(pytree.tree_structure((args, ordered)) != check.in_spec)


def _adapted(
    module: Any, check: CallCheck, meta: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> Arguments:
    """Call the adapter with the arguments that it was written for, whichever release's they are."""
    leaves, spec = pytree.tree_flatten((args, {name: kwargs[name] for name in check.keywords}))
    adapt = module.flat_args_adapter.adapt
    later = {"metadata": meta, "obj": args}
    parameters = inspect.signature(adapt).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    offered = inspect.signature(torch.export.FlatArgsAdapter.adapt).parameters if takes_any else {}
    wanted = {name: later[name] for name in later if name in parameters or name in offered}
    leaves = adapt(target_spec=check.in_spec, input_spec=spec, input_args=leaves, **wanted)
    module.adapted = True
    if len(leaves) != check.in_spec.num_leaves:
        raise CallError(
            f"the adapter gave {len(leaves)} inputs, the program takes {check.in_spec.num_leaves}"
        )
    adapted: Arguments = pytree.tree_unflatten(leaves, check.in_spec)
    return adapted
