import pytest

from .support import IREE, RELEASE, python


@pytest.mark.xfail(IREE == (3, 2), reason="IREE 3.2 loses transfers between devices", strict=True)
def test_sharded_resnet_runs_under_iree():
    result = python("examples/sharded_resnet.py")
    assert result.returncode == 0, result.stderr
    assert ("  fails with " in result.stdout) == (RELEASE >= (2, 4))
    assert "ran at batch 5 on 2 devices: matches eager" in result.stdout
