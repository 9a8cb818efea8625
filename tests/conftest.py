import functools

import pytest


@functools.cache
def has_gpu():
    """A GPU that is present but unusable raises, so that its tests fail and do not skip."""
    from warptune_tuner.measure.cuda import driver

    return bool(driver.gpus())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU, and none was found")
