import functools
import threading

import pytest
from tests.cuda import emulator
from tests.cuda.cases import CASES

from warptune_tuner.kernels.cuda.build import build
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.builder import Builder
from warptune_tuner.measure.cuda.gpu import Gpu


@pytest.fixture(scope="session")
def emulator_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("emulator")


@pytest.fixture
def emulated(monkeypatch, emulator_folder):
    """For the length of one test, the driver and the compiler are the emulator's."""
    emulator.install(monkeypatch, emulator_folder)
    return Gpu(0)


@pytest.fixture(scope="session")
def real_gpu():
    return Gpu(0)


@pytest.fixture(scope="module")
def real_builds(request, real_gpu, tmp_path_factory):
    """Builds a case by name. Those that the module's selected tests name start at once, on all cores."""
    selected = [item for item in request.session.items if item.path == request.path]
    names = [item.callspec.params.get("name") for item in selected if hasattr(item, "callspec")]
    with Builder(tmp_path_factory.mktemp("cache")) as builder:
        abandon = threading.Event()

        @functools.cache
        def submit(name):
            case = CASES[name]
            return builder.submit(case.workload, case.candidates, case.device, abandon)

        for name in names:
            if name in CASES and CASES[name].arch == real_gpu.device.arch:
                submit(name)
        yield submit
        abandon.set()


@pytest.fixture(params=["emulator", pytest.param("card", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue("emulated" if request.param == "emulator" else "real_gpu")


@pytest.fixture
def built_for(request, gpu, tmp_path_factory):
    """Builds a case for `gpu`. One planned for an older arch keeps that arch's instructions."""

    def built(case, name=None):
        own, planned = gpu.device.capability, case.device.capability
        if own < planned or (own != 90 and any("wgmma" in c.schedule["template"] for c in case.candidates)):
            pytest.skip(f"planned for {case.arch}, and this is {gpu.device.arch}")
        if name and own == planned and request.node.get_closest_marker("gpu"):
            answer = request.getfixturevalue("real_builds")(name).result()
            assert isinstance(answer, Built), answer
            return answer
        return build(case.workload, case.plans, gpu.device, tmp_path_factory.mktemp("kernel"))

    return built
