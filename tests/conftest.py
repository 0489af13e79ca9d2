"""Where its patch applies, a test marked `mends` runs once more with only that left out."""

import contextlib
import gc
import logging
import re

import pytest
import torch._dynamo

import shim
from shim._patches import TABLE

from .support import IREE, RELEASE

BY_ID = TABLE.patches

# Tracing makes so many objects that collecting them at the default rate takes much of a run.
gc.set_threshold(100_000)
# Pytest adds a handler to a logger that does not propagate, and torch then dumps each graph to it.
logging.getLogger("torch.__trace").propagate = True


def pytest_generate_tests(metafunc):
    mark = metafunc.definition.get_closest_marker("mends")
    if mark and shim.status().active and BY_ID[mark.args[0]].is_for(RELEASE, IREE):
        runs = [pytest.param(None, id="shim"), pytest.param(BY_ID[mark.args[0]], id="unpatched")]
        metafunc.parametrize("left_out", runs, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """On the fault's releases the control must fail, and in the way that its mark says."""
    patch = pyfuncitem.funcargs["left_out"]
    if patch is None:
        return (yield)
    expected = pyfuncitem.get_closest_marker("mends").kwargs["fails"]
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        if re.search(expected, f"{type(error).__name__}: {error}"):
            return True
        raise
    pytest.fail(f"it passes without {patch.id}, which claims {patch.releases}, IREE {patch.iree}")


@pytest.fixture(autouse=True)
def left_out(request):
    torch._dynamo.reset()
    torch.manual_seed(0)
    patch = getattr(request, "param", None)
    with shim.disabled(patch.id) if patch else contextlib.nullcontext():
        yield patch


@pytest.fixture(params=[True, False], ids=["strict", "nonstrict"])
def strict(request):
    return request.param
