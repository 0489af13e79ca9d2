"""The README's way from a checkpoint to several devices, run as it is written there."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers as tf

from ..support import ROOT

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
README = (ROOT / "README.md").read_text("utf-8")
(BLOCK,) = [x for x in re.findall(r"```sh\n(.*?)```", README, re.DOTALL) if "torchrun" in x]


def assert_prints_eagers_tokens(block, model, folder):
    (folder / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output(["sh", "-ec", block], cwd=folder, env=variables, text=True)
    prompt = list(map(int, block.split("generate.py 3")[1].split()))
    eagers = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    assert list(map(int, printed.splitlines()[-1].split())) == eagers[0, len(prompt) :].tolist()


def test_the_readmes_sharded_way_prints_eagers_tokens(tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    assert_prints_eagers_tokens(BLOCK, model, tmp_path)
    assert (tmp_path / "0.pt2").stat().st_size < 20e6
    scripts = [(ROOT / "examples" / x).read_text() for x in ("export_rank.py", "generate.py")]
    assert scripts[0].count("\n") < 45
    assert scripts[1].count("\n") < 30


def test_a_mixtral_from_save_pretrained_goes_the_same_way(tmp_path):
    sizes = {"hidden_size": 48, "intermediate_size": 32, "vocab_size": 15000}
    counts = {"num_attention_heads": 6, "num_key_value_heads": 3, "num_local_experts": 6}
    config = tf.MixtralConfig(num_hidden_layers=1, initializer_range=0.3, **sizes, **counts)
    model = tf.MixtralForCausalLM(config).eval()
    model.save_pretrained(tmp_path / "smol")
    _download, rest = BLOCK.split("\n", 1)
    assert_prints_eagers_tokens(rest, model, tmp_path)
