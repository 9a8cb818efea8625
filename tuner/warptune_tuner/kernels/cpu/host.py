"""This machine's C compiler."""

import functools
import shutil
import subprocess

from warptune_schemas.errors import HostFaultError


def compiler() -> str:
    if path := shutil.which("g++"):
        return path
    raise HostFaultError("g++ is not on PATH; install it (on Debian or Ubuntu: apt-get install g++)")


@functools.cache
def compiler_version() -> str:
    result = subprocess.run([compiler(), "-dumpfullversion", "-dumpversion"], capture_output=True, text=True)
    if result.returncode:
        raise HostFaultError(f"g++ does not run; reinstall it: {result.stderr.strip():.200}")
    return result.stdout.strip()
