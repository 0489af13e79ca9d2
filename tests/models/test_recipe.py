"""The README's way from SmolLM2's checkpoint to three devices, run as it is written there."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers as tf

from ..support import ROOT

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_readmes_sharded_way_prints_eagers_tokens(tmp_path):
    readme = (ROOT / "README.md").read_text("utf-8")
    (block,) = [x for x in re.findall(r"```sh\n(.*?)```", readme, re.DOTALL) if "torchrun" in x]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output(["sh", "-ec", block], cwd=tmp_path, env=variables, text=True)

    prompt = list(map(int, block.split("generate.py 3")[1].split()))
    model = tf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    eagers = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    assert list(map(int, printed.splitlines()[-1].split())) == eagers[0, len(prompt) :].tolist()
    assert (tmp_path / "0.pt2").stat().st_size < 20e6
    scripts = [(ROOT / "examples" / x).read_text() for x in ("export_rank.py", "generate.py")]
    assert scripts[0].count("\n") < 45
    assert scripts[1].count("\n") < 30
