"""Runs on a real torch from before the oldest supported release."""

import subprocess
import sys


def test_an_old_torch_is_left_alone_with_one_message():
    code = """
import shim, torch
torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
status = shim.status()
print(status.support, {patch.state for patch in status.patches}, hasattr(torch.export.Dim, "AUTO"))
"""
    command = [sys.executable, "-W", "ignore", "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "unsupported {'not needed'} False\n"
    (message,) = result.stderr.splitlines()
    assert message.startswith("shim supports torch 2.3+ and leaves torch 2.2.2")
