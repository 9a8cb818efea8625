"""Templates that other installed packages add. Code arrives only by installation."""

import functools
from collections.abc import Iterable
from importlib import metadata

from warptune_schemas.errors import HostFaultError
from warptune_tuner.kernels.template import Template

ENTRY_POINT_GROUP = "warptune.templates"


@functools.cache
def entry_points() -> tuple[metadata.EntryPoint, ...]:
    return tuple(sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name))


@functools.cache
def plugin_templates() -> tuple[Template, ...]:
    """Each entry point names a template or a sequence of them."""
    templates: list[Template] = []
    for entry in entry_points():
        try:
            loaded = entry.load()
            for template in loaded if isinstance(loaded, Iterable) else [loaded]:
                for member in ("name", "version", "knobs", "seeds", "plan"):
                    getattr(template, member)
                templates.append(template)
        except Exception as error:
            raise HostFaultError(
                f"plug-in {entry.name} ({entry.value}) does not load; mend or uninstall it: {error}"
            ) from error
    return tuple(templates)
