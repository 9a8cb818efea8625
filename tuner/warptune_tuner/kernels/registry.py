"""Which templates exist, and which workloads a device can serve."""

import collections
import functools
from collections.abc import Mapping

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_schemas.errors import HostFaultError, UnsupportedWorkloadError
from warptune_schemas.trial import Trial
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.buckets import buckets
from warptune_tuner.kernels.cpu.template import TEMPLATES as CPU_TEMPLATES
from warptune_tuner.kernels.cuda.arch import unsupported_types
from warptune_tuner.kernels.plugins import plugin_templates
from warptune_tuner.kernels.template import Rejected, Template


def builtin_templates(gpu: bool) -> tuple[Template, ...]:
    if not gpu:
        return CPU_TEMPLATES
    from warptune_tuner.kernels.cuda.templates import TEMPLATES

    return TEMPLATES


@functools.cache
def templates(gpu: bool) -> Mapping[str, Template]:
    """By name. Every plug-in is included: its `knobs` declines the devices that it does not serve."""
    found: dict[str, Template] = {}
    for template in (*builtin_templates(gpu), *plugin_templates()):
        if found.setdefault(template.name, template) is not template:
            raise HostFaultError(f"two templates are named {template.name}; uninstall or rename the plug-in")
    return found


def template_version(name: str) -> int:
    """The installed version, or 0 for a template that is not installed."""
    template = templates(False).get(name) or templates(True).get(name)
    return template.version if template else 0


def is_comparable(template: Template | None, trial: Trial) -> bool:
    """Whether a trial's time still holds for its schedule."""
    if template is None:
        return False
    return (
        getattr(template, "comparable_from", template.version) <= trial.template_version <= template.version
    )


def check_supported(workload: Workload, device: Device) -> None:
    """Raise `UnsupportedWorkloadError`, with the cause, unless some schedule serves the workload."""
    if device.is_gpu and (rejected := unsupported_types(workload, device)):
        raise UnsupportedWorkloadError(rejected.reason)
    _check_memory(workload, device)
    for bucket in buckets(workload, device):
        if reasons := _objections(bucket, device):
            raise UnsupportedWorkloadError(f"no kernel for {bucket} on {device.arch}: {'; '.join(reasons)}")


def _check_memory(workload: Workload, device: Device) -> None:
    needed, purpose, call = workload.tensor_bytes, "its tensors", workload.at(workload.max_size)
    if needed <= device.memory_bytes and not device.is_gpu:
        # The reference keeps float64 copies of the operands, and several of the output.
        batch, m, _, _ = workload.extents
        operand_values = (
            sum(each.bytes_at(call.max_size) for each in call.joined().dequantised().inputs[:2])
            * 8
            // dtypes.BITS[workload.dtype]
        )
        # It widens one expert at a time, though all are drawn in float32.
        operand_values //= 3 if workload.routed else 1
        needed, purpose = (
            8 * needed + 24 * operand_values + 96 * batch * m * workload.widest,
            "its tensors and their check",
        )
    if needed > device.memory_bytes:
        raise UnsupportedWorkloadError(
            f"{workload} needs {needed / 2**30:,.1f} GiB of memory for {purpose}, "
            f"and {device.name} has {device.memory_bytes / 2**30:,.1f} GiB"
        )


def _objections(workload: Workload, device: Device) -> list[str]:
    """Each template's commonest reason for refusing; empty as soon as one schedule is legal."""
    objections = []
    for template in templates(device.is_gpu).values():
        knobs = template.knobs(workload, device)
        if isinstance(knobs, Rejected):
            objections.append(knobs.reason)
            continue
        reasons = collections.Counter({"it has no schedule": 0})
        for schedule in template.seeds(workload, device):
            plan = template.plan(workload, schedule, device)
            if not isinstance(plan, Rejected):
                return []
            reasons[plan.reason] += 1
        objections.append(f"{template.name}: {reasons.most_common(1)[0][0]}")
    return list(dict.fromkeys(objections))
