"""Which device a request means."""

import re
from collections.abc import Collection, Iterable

from warptune_schemas.device import Device
from warptune_schemas.job import Target
from warptune_schemas.problem import AmbiguousDeviceError


def identity(device: Device) -> tuple[str, str]:
    """Equal for devices whose times are comparable, whatever their memory."""
    return device.arch, device.key


def named(devices: Iterable[Device], name: str | None) -> list[Device]:
    """The devices with this name or key, else those whose key holds it as whole words: A10 is no A100."""
    wanted, devices = (name or "").lower(), list(devices)
    if not wanted:
        return devices
    exact = [device for device in devices if wanted in (device.name.lower(), device.key.lower())]
    words = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9])")
    return exact or [device for device in devices if words.search(device.key.lower())]


def matching(devices: Iterable[Device], target: Target, *, knows_gpu: bool) -> list[Device]:
    """With neither arch nor device, `cpu` is meant only if no GPU is known."""
    if target.arch:
        devices = [device for device in devices if device.arch == target.arch]
    elif not target.device:
        devices = [device for device in devices if device.is_gpu == knows_gpu]
    return named({identity(device): device for device in devices}.values(), target.device)


def only(devices: Collection[Device]) -> Device | None:
    if len(devices) > 1:
        raise AmbiguousDeviceError([device.key for device in devices])
    return next(iter(devices), None)
