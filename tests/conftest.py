"""Runs each test marked `mends` once more with only its patch left out."""

import pytest
import torch._dynamo
from shim._patching.patcher import Patcher

import shim
from shim import _patches

from .support import RELEASE

PATCHES = {patch.id: patch for patch in _patches.PATCHES}


def pytest_generate_tests(metafunc):
    mark = metafunc.definition.get_closest_marker("mends")
    if mark and shim.status().active:
        patch = PATCHES[mark.args[0]]
        reason = f"torch {patch.releases} needs {patch.id}"
        must_fail = pytest.mark.xfail(RELEASE in patch.releases, reason=reason, strict=True)
        runs = [pytest.param(None, id="shim"), pytest.param(patch, id="unpatched", marks=must_fail)]
        metafunc.parametrize("left_out", runs, indirect=True)


@pytest.fixture(autouse=True)
def left_out(request):
    torch._dynamo.reset()
    torch.manual_seed(0)
    patch = getattr(request, "param", None)
    if patch is None:
        yield
        return
    others = [each for each in _patches.PATCHES if each is not patch]
    patcher = Patcher(others, _patches.SUPPORTED, _patches.__name__)
    with shim.disabled():
        patcher.install()
        yield
        patcher.uninstall()


@pytest.fixture(params=[True, False], ids=["strict", "nonstrict"])
def strict(request):
    return request.param
