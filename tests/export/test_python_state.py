"""What a model keeps in Python is right in its program, or is refused by name."""

import copy
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch.export import export
from torch.utils import _pytree as pytree

import shim
from shim._calls.python_state import PythonState
from shim._patches import patcher

from ..support import ROUTES, assert_same, module, t

ROWS = ({0: "rows"},)
SEEN = []


def keeping(forward, state):
    model = module(forward)
    vars(model).update(copy.deepcopy(state))
    return model


def advances(self, x):
    self.position += 4
    return x + self.position


def flags(self, x):
    result = x * (1 if self.held["is_first"] else 2)
    self.held["is_first"] = False
    return result


def appends(self, x):
    self.stream.chunks.append(1)
    return x * len(self.stream.chunks)


def warms_up(self, x):
    self.steps += 1
    return x * (1 if self.steps < 5000 else 2)


def keeps_a_global(self, x):
    SEEN.append(1)
    return x * len(SEEN)


def advances_an_array(self, x):
    self.at[0] += 1
    return x + int(self.at[0])


@pytest.mark.mends("python-state", fails="DID NOT RAISE")
def test_a_position_is_refused_by_name():
    with pytest.raises(
        shim.StructureError, match=r"(?s)position: .*make it a buffer.*python-state"
    ):
        export(keeping(advances, {"position": 0}), (t(4),), strict=False)


@pytest.mark.parametrize(
    ("forward", "state", "path"),
    [
        (advances, {"position": 0}, "position"),
        (flags, {"held": {"is_first": True}}, r"held\['is_first'\]"),
        (appends, {"stream": types.SimpleNamespace(chunks=[])}, "stream.chunks"),
        (warms_up, {"steps": 0}, "steps"),
        (keeps_a_global, {}, "SEEN"),
        (advances_an_array, {"at": np.zeros(1)}, "(at|aten.*)"),
        (lambda self, x: x + next(self.ids), {"ids": itertools.chain(range(99))}, "ids"),
    ],
)
def test_state_that_matters_is_refused(forward, state, path, strict):
    try:
        with shim.disabled():
            export(keeping(forward, state), (t(4),), strict=strict)
    except Exception:
        path = ""  # torch refuses it in its own words
    with pytest.raises(Exception, match=path and f"{path}: "):
        export(keeping(forward, state), (t(4),), strict=strict)


def test_a_variable_of_a_closure_is_refused():
    count = 0

    def forward(self, x):
        nonlocal count
        count += 1
        return x * count

    with pytest.raises(shim.StructureError, match="count: "):
        export(module(forward), (t(4),), strict=False)


def counts(self, x):
    self.calls += 1
    self.held.log.append("called")
    return x * 2


def fills_once(self, x):
    if "table" not in self.held.tables:
        self.held.tables["table"] = [0.5, 1.5, 2.5, 3.5]
    return x + torch.tensor(self.held.tables["table"])


def keeps_a_map(self, x):
    self.held.scores = x.softmax(0)
    return self.held.scores * 2


@pytest.mark.parametrize(
    ("forward", "state"),
    [
        (counts, {"calls": 0, "held": types.SimpleNamespace(log=[])}),
        (fills_once, {"held": types.SimpleNamespace(tables={})}),
        (keeps_a_map, {"held": types.SimpleNamespace(scores=None)}),
        (lambda self, x: x * (0 if self.training and random.random() < 0.5 else 2), {}),
        (lambda self, x: x * (0 if np.random.rand() < self.drop else 2), {"drop": 0.0}),
    ],
)
def test_state_that_changes_no_result_is_taken(forward, state):
    run = export(keeping(forward, state).eval(), (t(4),), strict=False).module()
    model = keeping(forward, state).eval()
    for x in t(3, 4):
        assert_same(run(x), model(x))


@pytest.mark.parametrize(
    ("draw", "path"),
    [
        (lambda _: random.random(), "random"),
        (lambda _: np.random.rand(), "numpy.random"),
        (lambda _: np.random.default_rng().random(), "a generator"),
        (lambda self: self.chance.random(), "chance"),
    ],
)
def test_a_random_number_does_not_become_a_constant(draw, path):
    model = keeping(lambda self, x: x + draw(self), {"chance": np.random.default_rng(0)})
    with pytest.raises(shim.StructureError, match=f"{path}: .*constant"):
        export(model, (t(4),), strict=False)


@pytest.mark.parametrize("key", ["rows4", "rows17"])
def test_a_size_in_a_key_is_refused_with_its_line(key):
    model = module(lambda self, x: x * self.gains.get(f"rows{x.shape[0]}", 1))
    model.gains = {key: 2}
    with pytest.raises(shim.StructureError, match=r"test_python_state.py:\d+: .* becomes text"):
        export(model, (t(4),), dynamic_shapes=ROWS, strict=False)


def test_a_size_that_is_only_logged_is_harmless():
    model = module(lambda _, x: print(f"{x.shape[0]} rows of {x.shape}") or x * 2)
    assert_same(
        export(model, (t(4),), dynamic_shapes=ROWS, strict=False).module()(x := t(9)), x * 2
    )


def test_verify_makes_several_calls():
    with shim.disabled():
        program = export(module(lambda _, x: x + 4), (t(4),))
    model = keeping(advances, {"position": 0})
    with pytest.raises(AssertionError, match="in call 2 of a row"):
        shim.verify(model, program)
    assert model.position == 0


class Window:
    """Flattening drops all but the rows, as it does for a sliding-window cache."""

    def __init__(self, rows, seen=3, name=""):
        self.rows, self.seen, self.name = rows, seen, name


pytree.register_pytree_node(
    Window,
    lambda window: ([window.rows], None),
    lambda children, _: Window(*children),
    flatten_with_keys_fn=lambda window: ([(pytree.GetAttrKey("rows"), window.rows)], None),
    serialized_type_name="tests.Window",
)


def shifted():
    return module(lambda _, window: window.rows + window.seen)


@pytest.mark.mends("dropped-fields", fails="DID NOT RAISE")
def test_an_example_that_loses_a_field_is_refused(strict):
    with pytest.raises(shim.StructureError, match=r"window.seen: is 9, and 3 once"):
        export(shifted(), (Window(t(3), seen=9),), strict=strict).module()(Window(t(3), seen=9))


def test_a_call_that_loses_a_field_is_refused(strict):
    program = export(shifted(), (Window(t(3), name="example"),), strict=strict)
    for make in ROUTES.values():
        assert_same(make(program)(Window(x := t(3), name="other")), x + 3)
        with pytest.raises(shim.StructureError, match=r"window.seen: is 9"):
            make(program)(Window(t(3), seen=9))


def test_a_field_that_no_result_needs_may_be_lost(strict):
    model = module(lambda _, window: window.rows * (2 if window.seen >= 0 else 3))
    run = export(model, (Window(t(3), seen=9),), strict=strict).module()
    assert_same(run(Window(x := t(3), seen=7)), x * 2)


def test_verify_gives_the_model_the_users_own_objects():
    with shim.disabled():
        program = export(module(lambda _, window: window.rows + 3), (Window(t(3)),), strict=False)
    with pytest.raises(AssertionError, match="differs"):
        shim.verify(shifted(), program, (Window(t(3), seen=9),))


def test_restoring_a_model_leaves_the_shims_own_state_alone():
    model = torch.nn.Module()
    model.helper = patcher
    with patcher.hooked("size-contract"):
        state = PythonState({"": model})
    assert not state.changed()
