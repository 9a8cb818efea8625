"""Runs the tutorial's commands in one shell, on the CPU and with a tiny model."""

import ast
import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.service.postgresql import free_port
from tests.torch.frontends.test_transformers import save_tiny_model

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
LAYER_CALLS = 16 * 15
"""The model has 15 linear layers, and runs once for each new token."""


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL, re.S | re.M)


def test_the_tutorial_ends_with_a_model_that_runs_on_its_pack(tmp_path):
    save_tiny_model(tmp_path / re.search("MODEL=(.*)", TUTORIAL)[1])
    (tmp_path / "generate.py").write_text(*blocks("python"))
    # This environment stands in for both installs, which .ci/run and test_runtime_alone.py check.
    programs, port = Path(sys.executable).parent, free_port()
    script = "".join(block for block in blocks("sh") if "pip install" not in block)
    script = script.replace("serving-env/bin", str(programs)).replace(":8000", f":{port}")
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "WARPTUNE_PORT": str(port)}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "no_proxy": "*", "HF_HUB_OFFLINE": "1"}
    with (tmp_path / "output").open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-euc", script], cwd=tmp_path, env=environment, stdout=output, process_group=0
        )
    try:
        assert shell.wait() == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "output").read_text()
    assert '"state":"succeeded"' in printed and "Backed up" in printed and "Tensor cores are" in printed
    coverage = ast.literal_eval(printed.splitlines()[-1])
    assert (coverage["served"], coverage["missed"]) == (LAYER_CALLS, {})
