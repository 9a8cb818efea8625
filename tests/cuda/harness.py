"""Runs one schedule on a real or emulated GPU, against the NumPy reference."""

import ctypes
import itertools

import numpy as np

from warptune_runtime.driver import call
from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.further import compare_further_arrays
from warptune_runtime.reference.inputs import make_case
from warptune_runtime.reference.results import TENSOR_CORES, compare, expected
from warptune_runtime.reference.routing import routings
from warptune_tuner.kernels.cuda.build import build
from warptune_tuner.kernels.cuda.templates import TEMPLATES
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.measure.cuda.gpu import Memory
from warptune_tuner.measure.cuda.library import Library

BY_NAME = {template.name: template for template in TEMPLATES}


def plan_of(workload, schedule, device):
    plan = BY_NAME[schedule["template"]].plan(workload, schedule, device)
    assert not isinstance(plan, Rejected), plan
    return plan


def first_legal(name, workload, device, **knobs):
    """The template's best-estimated seed that is legal with these knobs changed."""
    template = BY_NAME[name]
    schedules = [seed | knobs for seed in template.seeds(workload, device)]
    plans = [(template.plan(workload, schedule, device), schedule) for schedule in schedules]
    legal = [(plan.estimate_us, schedule) for plan, schedule in plans if not isinstance(plan, Rejected)]
    assert legal, {plan.reason for plan, _ in plans}
    return min(legal, key=lambda pair: pair[0])[1]


def upload(array):
    memory = Memory(array.nbytes)
    call("cuMemcpyHtoD_v2", memory.address, ctypes.c_char_p(array.tobytes()), array.nbytes)
    return memory


def run(gpu, workload, built, m, inputs):
    """Returns `out`. Any further outputs take their places in `inputs`."""
    size = workload.output.bytes_at(m)
    poisoned = [np.full(count, 0xFF, np.uint8) for count in (size, built.workspace_bytes)]
    memory = [upload(array) for array in (*inputs, *poisoned)]
    call("cuStreamSynchronize", 0)
    with Library(gpu, built, workload, m) as library:
        library.run([each.address for each in memory])
    for at in workload.further_places:
        content = gpu.read(memory[at].address, inputs[at].nbytes)
        inputs[at] = np.frombuffer(content, inputs[at].dtype).reshape(inputs[at].shape)
    out = np.frombuffer(gpu.read(memory[-2].address, size), numpy_dtype(workload.output.dtype))
    return out.reshape(workload.output.shape_at(m))


def run_and_compare(gpu, workload, built, m, seed=0):
    """Experts run on small integers too, where their bounds are far tighter, and attention on hard inputs."""
    if workload.has_formulas:
        calls = workload.samples([(m * 3 // 4 + 1, m)])
        return max(run_and_compare(gpu, call, built, call.max_size, seed) for call in calls)
    worst = 0
    for routing, small in itertools.product(routings(workload), {False, workload.op in ("moe", "attention")}):
        inputs, plain = make_case(workload, m, np.random.default_rng(seed), small, routing)
        out = run(gpu, workload, built, m, inputs)
        worst = max(worst, compare(out, *expected(workload, plain, TENSOR_CORES)))
        worst = max(worst, compare_further_arrays(workload, m, [*inputs, out]))
    return worst


def check_schedule(gpu, workload, schedule, device, folder):
    """The worst error as a fraction of its bound; with a dynamic m, over both ends and the middle."""
    built = build(workload, [plan_of(workload, schedule, device)], device, folder)
    top = workload.max_size
    sizes = {1, top // 2 + 1, top} if workload.span else {top}
    return max(run_and_compare(gpu, workload, built, m) for m in sizes)
