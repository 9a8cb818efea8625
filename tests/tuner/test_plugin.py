"""The example plug-in, found through its own entry point."""

import subprocess
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from tests.tuner.plugging import installed

from warptune_schemas.errors import HostFaultError
from warptune_schemas.trial import Candidate
from warptune_schemas.workload import Conv2d, Matmul
from warptune_tuner import devices, search
from warptune_tuner.kernels import plugins, registry
from warptune_tuner.kernels.cuda.arch import reference_device
from warptune_tuner.kernels.space import Space
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.measure.builder import Builder
from warptune_tuner.measure.runner import Runner

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"
MATMUL = Matmul(m=130, n=200, k=1000, dtype="float16")
CONV = Conv2d(batch=2, height=9, width=9, in_channels=64, out_channels=32, kernel=3, padding=1, dtype="int8")


@pytest.fixture
def example(tmp_path):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    with installed(tmp_path, EXAMPLE, project["entry-points"][plugins.ENTRY_POINT_GROUP]):
        yield


def prefetching(workload, device):
    space = Space(workload, device)
    own = (seed for seed in space.seeds if seed["template"] == "mma_prefetch")
    schedule = next(seed for seed in own if not isinstance(space.plan(seed), Rejected))
    return Candidate(workload=workload, schedule=schedule)


def test_the_search_proposes_it_for_a_gpu_only(example):
    proposed = search.propose(MATMUL, reference_device("sm_80"), [], trials=64, batch=64, seed=0)
    assert "mma_prefetch" in {candidate.schedule["template"] for candidate in proposed}
    assert registry.template_version("mma_prefetch") == 1
    assert list(Space(MATMUL, devices.device_for("cpu")).knobs) == ["cpu"]


def test_its_header_is_compiled_into_the_kernel(example, tmp_path):
    device = reference_device("sm_90")
    wheel = metadata.files("nvidia-cuda-nvdisasm")
    nvdisasm = next(file.locate() for file in wheel if file.name == "nvdisasm")
    with Builder(tmp_path) as builder:
        for workload in (MATMUL, CONV):
            files = builder.build(workload, [prefetching(workload, device)], device).files
            assert (EXAMPLE / "warptune_prefetch/prefetch.cuh").read_bytes() in files["kernel.cu"]
            (tmp_path / "kernel.cubin").write_bytes(files["kernel.cubin"])
            listing = subprocess.check_output([nvdisasm, tmp_path / "kernel.cubin"])
            assert b"CCTL.E.PF2" in listing


@pytest.mark.gpu
def test_its_kernels_are_right(example, tmp_path):
    slot = devices.local_slots()[0]
    if not slot.device.is_gpu:
        pytest.skip("needs an NVIDIA GPU")
    with Runner(slot, tmp_path) as runner:
        for workload in (MATMUL, CONV):
            assert runner.finish(workload, [prefetching(workload, slot.device)]).check.error_to_bound <= 1


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("no_such_module:TEMPLATE", "plug-in broken .* does not load"),
        ("math:pi", "plug-in broken .* does not load"),
        ("warptune_tuner.kernels.cpu.template:CpuTemplate", "two templates are named cpu"),
    ],
)
def test_a_broken_plugin_is_named(tmp_path, target, words):
    with installed(tmp_path, tmp_path, {"broken": target}), pytest.raises(HostFaultError, match=words):
        registry.templates(False)
