"""Installs a template plug-in for this process and its children, as pip would."""

import contextlib
import os

import pytest

from warptune_tuner.kernels import plugins, registry, space
from warptune_tuner.measure import cache
from warptune_tuner.measure.pool import BuildPool


def forget():
    cached = (plugins.entry_points, plugins.plugin_templates, registry.templates, space.space_for)
    for function in (*cached, cache.sources_digest, cache._environment):
        function.cache_clear()


@contextlib.contextmanager
def installed(site, source, entry_points):
    info = site / "test_plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: test-plugin\nVersion: 1\n")
    lines = [f"[{plugins.ENTRY_POINT_GROUP}]", *(f"{name} = {value}" for name, value in entry_points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        for folder in (site, source):
            patch.syspath_prepend(folder)
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        # Builders that started earlier would not know the plug-in.
        patch.setattr(BuildPool, "_shared", None)
        forget()
        try:
            yield
        finally:
            forget()
