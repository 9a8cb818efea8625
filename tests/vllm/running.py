"""Starts vLLM engines in an environment of their own, which has only vLLM and the runtime."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from warptune import cli

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TIE = 2**-7
ENGINES_SECONDS = 1100
ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1",
}  # fmt: skip
FOR_TESTS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1",
}  # fmt: skip


@functools.cache
def python_with(version):
    """The first call downloads several gigabytes. Later ones install only the runtime again."""
    folder = ROOT / f".venv-vllm-{version}"
    with FileLock(folder / "installing.lock"):
        subprocess.run(
            ["uv", "venv", "--quiet", "--allow-existing", "--python", sys.executable, folder], check=True
        )
        packages = [f"vllm=={version}", ROOT / "runtime", HERE / "cpu_platform"]
        renewed = ["--reinstall-package=warptune-runtime", "--reinstall-package=vllm-on-cpu"]
        subprocess.run(
            ["uv", "pip", "install", "--quiet", "--python", folder, *packages, *renewed], check=True
        )
    return folder / "bin/python"


def tune(*arguments):
    with pytest.raises(SystemExit) as ending:
        cli.run(["tune", *map(str, arguments), "--trials", "0", "--min-speedup", "0"])
    assert not ending.value.code


class Results(dict):
    def __getitem__(self, name):
        result = super().__getitem__(name)
        assert "error" not in result, result["error"]
        return result


def run_engines(python, folder, jobs, **variables):
    """Each job has the arguments of `engine.run`. They run in turn, in one process."""
    folder.mkdir(exist_ok=True)
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARPTUNE_")}
    own = {"VLLM_CACHE_ROOT": folder.parent / "cache", **ON_LOOPBACK, **FOR_TESTS, **variables}
    with (folder / "log").open("w") as log:
        ran = subprocess.run(
            [python, HERE / "engine.py", folder / "jobs.json", folder / "results.json"],
            env=inherited | {name: str(value) for name, value in own.items()}, stdout=log, stderr=log,
            timeout=ENGINES_SECONDS,
        )  # fmt: skip
    assert ran.returncode == 0, (folder / "log").read_text()[-4000:]
    return Results(json.loads((folder / "results.json").read_text()))


def error_of(result, expected, steps=None):
    """Of the logits, as a share of their norm."""
    ours, theirs = _comparable_logits(result, expected, steps)
    return float((ours - theirs).norm() / theirs.norm())


def has_same_tokens(result, expected):
    """Either token will do where two are tied to within rounding."""
    ours, theirs = _comparable_logits(result, expected)
    chosen = theirs.gather(1, ours.argmax(1, keepdim=True))[:, 0]
    return bool((theirs.amax(1) - chosen < TIE).all())


def _comparable_logits(result, expected, steps=None):
    """A row for each step of each prompt, up to the first token that differs."""
    agree = (torch.tensor(result["tokens"]) == torch.tensor(expected["tokens"])).T.cumprod(0).bool()
    rows = torch.cat([torch.ones_like(agree[:1]), agree[:-1]])[:steps].flatten().nonzero()[:, 0]
    return [torch.tensor(each["logits"])[rows] for each in (result, expected)]
